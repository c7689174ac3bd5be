"""The training path around the methods: batching, evaluation, images, data, records, start-up."""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from adapterbook.data import user
from adapterbook.notebooks.costs import Measurement
from adapterbook.runs.inputs import tasks_of
from adapterbook.runs.record import Outcome, Record
from adapterbook.runs.spec import Data, Method, Precision, Spec, Training
from adapterbook.runs.store import Store
from adapterbook.runs.training.encoding import IGNORE, Examples, Row
from adapterbook.runs.training.evaluation import fastest
from adapterbook.runs.training.learner import Learner, Problem
from adapterbook.runs.training.loop import fit, plan
from adapterbook.runs.training.models import fit_positions
from adapterbook.runs.training.saved import learner_for
from benchmarks.harness import Bench, agree, disturb


def _learner(
    bench: Bench, model: str, data: Data, method: Method, precision: Precision = "fp32"
) -> tuple[Learner, Any]:
    training = Training(steps=2 if bench.smoke else 6, lr=1e-5, batch_size=8)
    spec = Spec(model=bench.name(model), data=data, method=method, training=training)
    (task,) = tasks_of(spec)
    learner = learner_for(spec.but(precision=precision), Problem.of([task]))
    disturb(learner.model)
    return learner, task


def _mawps(bench: Bench, precision: Precision = "fp32") -> tuple[Learner, Any]:
    data = Data(name="generated/sums" if bench.smoke else "arithmetic/mawps")
    options = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
    return _learner(bench, "smollm", data, Method(name="lora", options=options), precision)


def _sample(examples: Examples, count: int) -> Examples:
    chosen = np.random.default_rng(0).permutation(len(examples.rows))[:count]
    return Examples([examples.rows[at] for at in chosen])


def _typical(examples: Examples, batches: np.ndarray, count: int) -> list[Row]:
    """Return the rows of ``count`` batches, taken at evenly spaced quantiles of their width."""
    by_width = batches[np.argsort(examples.lengths()[batches].max(1), kind="stable")]
    middles = (2 * np.arange(count) + 1) * len(batches) // (2 * count)
    return [examples.rows[at] for at in by_width[middles].flatten()]


def training(bench: Bench) -> Iterator[Measurement]:
    """Our path at its own precision against a stock Trainer in fp32, each on typical batches."""
    (learner, task), stock = _mawps(bench, "auto"), _mawps(bench)[0].model
    everything, half = learner.encode(task.train), learner.spec.precision == "bf16"
    steps = len(everything.rows) // 8
    grouped = plan(everything.lengths(), steps, 8, (0,))
    shuffled = np.random.default_rng(0).permutation(grouped.flatten()).reshape(steps, 8)
    examples = Examples(_typical(everything, grouped, learner.steps))
    theirs = _typical(everything, shuffled, learner.steps)
    rows = [
        {
            "input_ids": row["input_ids"] + row["answer"],
            "labels": [IGNORE] * len(row["input_ids"]) + row["answer"],
        }
        for row in theirs
    ]
    collate = DataCollatorForSeq2Seq(learner.encoder.tokenizer)
    with torch.no_grad():
        ours = learner.loss(learner.net, learner.collate(theirs[:8]))
        loose = {"rtol": 0.05, "atol": 0.0} if half else {}
        torch.testing.assert_close(ours, stock(**collate(rows[:8])).loss, **loose)

    def stock_epoch() -> None:
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"disable_tqdm": True, "save_strategy": "no", "report_to": "none"}
            arguments = TrainingArguments(
                folder,
                num_train_epochs=1,
                train_sampling_strategy="sequential",
                use_cpu=True,
                **quiet,
            )
            trainer = Trainer(stock, arguments, collate, rows)
            trainer.remove_callback(PrinterCallback)
            trainer.train()

    arms = {"ours": partial(fit, learner, examples, lambda *_: None), "stock": stock_epoch}
    yield Measurement(
        name="steps",
        setting=f"{bench.name('smollm')}, LoRA of rank 16 on all projections, "
        f"{learner.steps} steps of 8 examples of {learner.spec.data.name}, "
        f"ours in {learner.spec.precision}",
        samples=bench.race(arms, 3, warm=0),
    )


def evaluation(bench: Bench) -> Iterator[Measurement]:
    """Generating merged and sorted by length, against unmerged and in the data's order."""
    learner, task = _mawps(bench)
    examples, answers = _sample(learner.encode(task.validation), 64), {}

    def ours() -> None:
        with fastest(learner):
            answers["ours"] = learner.predict(examples, new_tokens=4)

    def plain() -> None:
        halves = Examples(examples.rows[:32]), Examples(examples.rows[32:])
        answers["plain"] = [a for half in halves for a in learner.predict(half, new_tokens=4)]

    samples = bench.race({"ours": ours, "plain": plain}, 3, warm=0)
    if answers["ours"] != answers["plain"]:
        raise AssertionError("Merging or sorting changed an answer.")
    setting = f"{bench.name('smollm')}, 64 questions, 4 new tokens"
    yield Measurement(name="generation", setting=setting, samples=samples)


def images(bench: Bench) -> Iterator[Measurement]:
    """What is saved by doing once the work that does not change from step to step."""
    size = 16 if bench.smoke else 56
    data = Data(name="digits", image_size=size, shots=3, max_eval=10)
    frozen, task = _learner(bench, "dinov2", data, Method(name="frozen"))
    rows = task.train.select(range(24))
    encoder, base = frozen.encoder, bench.model("dinov2")
    decoded, features = encoder.encode(rows).rows, frozen.collate(frozen.encode(rows).rows)
    setting = f"{bench.name('dinov2')}, 24 digits at {size} pixels"
    arms = {
        "once": lambda: encoder.collate(decoded),
        "every step": lambda: encoder.collate(encoder.encode(rows).rows),
    }
    yield Measurement(name="decoding", setting=setting, samples=bench.race(arms, 15))
    batch, fitted = encoder.collate(decoded), copy.deepcopy(base)
    fit_positions(fitted, size)
    agree(batch, base, fitted)
    with torch.no_grad():
        arms = {"once": partial(fitted, **batch), "every step": partial(base, **batch)}
        yield Measurement(name="positions", setting=setting, samples=bench.race(arms, 15))
        arms = {
            "once": lambda: frozen.net(features["features"])["logits"],
            "every step": lambda: frozen.model(**batch).logits,
        }
        torch.testing.assert_close(*(arm() for arm in arms.values()), atol=1e-4, rtol=1e-4)
        yield Measurement(name="frozen features", setting=setting, samples=bench.race(arms, 5))


def growth(bench: Bench) -> Iterator[Measurement]:
    """Ten times the rows of a user's file, and ten times the records."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        readers, finders = {}, {}
        for rows in (100, 1000) if bench.smoke else (100_000, 1_000_000):
            file, words = Path(name, f"{rows}.csv"), rng.integers(10**4, size=(rows, 12)).tolist()
            lines = (f"w{' w'.join(map(str, row))},class {row[0] % 5}\n" for row in words)
            file.write_text("text,label\n" + "".join(lines))
            readers[f"{rows:,} rows"] = partial(user.inspect, str(file))
        setting = "inspecting a CSV file of 12 words a row"
        yield Measurement(name="data", setting=setting, samples=bench.race(readers, 3, warm=0))
        costs = {"train_seconds": 0, "seconds": 0, "peak_memory_bytes": 0}
        curves: Any = {"loss": rng.random(200).round(6).tolist()}
        outcome = Outcome(status="finished", metric="accuracy", curves=curves, **costs)
        shared: Any = {"data": Data(name="digits"), "training": Training(steps=200, lr=1e-3)}
        for count in (2, 20) if bench.smoke else (300, 3000):
            store, lora = Store(folder=Path(name, str(count))), Method(name="lora")
            specs = [Spec(model="any", method=lora, seed=seed, **shared) for seed in range(count)]
            for spec in specs:
                store.put(Record(spec=spec, outcome=outcome))
            finders[f"{count:,} records"] = partial(_read_all, store, specs)
        setting = "looking up made-up records with 200-step curves"
        yield Measurement(name="records", setting=setting, samples=bench.race(finders, 3))


def _read_all(store: Store, specs: list[Spec]) -> None:
    if None in map(store.get, specs):
        raise AssertionError("A record was not found.")


def start(bench: Bench) -> Iterator[Measurement]:
    """The command line's start-up, beside the import that it avoids."""
    run = partial(subprocess.run, check=True, capture_output=True)
    arms = {"adapterbook --help": partial(run, [sys.executable, "-m", "adapterbook", "--help"])}
    if not bench.smoke:
        arms["importing PEFT"] = partial(run, [sys.executable, "-c", "import peft"])
    yield Measurement(name="help", setting="a new process", samples=bench.race(arms, 3))
