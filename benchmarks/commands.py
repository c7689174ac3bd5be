"""What ``compare`` and ``train --from`` reach on Banking77, from CSV files as a user has them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from unittest.mock import patch

import pandas as pd
import torch
from datasets import Dataset
from torch.nn.functional import normalize

from adapterbook import apply, cli
from adapterbook.compare import arms
from adapterbook.compare.plan import Planner
from adapterbook.data.cutting import shuffled
from adapterbook.data.loading import load
from adapterbook.methods.class_means import Moments
from adapterbook.notebooks.costs import Measurement, folders
from adapterbook.runs import budget
from adapterbook.runs.training.encoding import Texts, grouped
from adapterbook.runs.training.models import load_base
from benchmarks.harness import Bench

MONTHS, INTENTS = 4, 11
#: A month's plan is fixed at about three epochs, so that it is the same on any machine.
MONTH = budget.Effort(steps=200, blocks=3)


def _tables(bench: Bench) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows, and the test rows that are not among them."""
    name, shots = ("generated/texts", 6) if bench.smoke else ("banking77", None)
    (task,) = load(name, test=True, shots=shots, eval_shots=shots)
    assert task.test
    parts = [rows.to_pandas() for rows in (task.train, task.validation, task.test)]
    parts = [part.assign(label=[task.labels[at] for at in part["label"]]) for part in parts]
    return pd.concat(parts[:2]), parts[2]


def _months(bench: Bench) -> tuple[list[pd.DataFrame], pd.DataFrame, str]:
    """Deal out some intents. Return each month's rows, the test rows of all, and a description."""
    train, test = _tables(bench)
    months, size = (2, 2) if bench.smoke else (MONTHS, INTENTS)
    names = shuffled(sorted(set(train["label"])), 0)[: months * size]
    parts = [train[train["label"].isin(names[at::months])] for at in range(months)]
    test = test[test["label"].isin(names)]
    rows = f"{sum(map(len, parts))} training and {len(test)} test rows"
    return parts, test, f"{_model(bench)}, {months} months of {size} intents, {rows}"


def _model(bench: Bench) -> str:
    return arms.MODELS["text_classification"][bench.smoke]


@contextmanager
def _workplace(bench: Bench, name: str) -> Iterator[Path]:
    """Give a folder that outlasts an interruption, and is removed once the work is done."""
    folder = Path(mkdtemp()) if bench.smoke else folders()[0] / name
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    rmtree(folder)


def _accuracy(model: Path, test: pd.DataFrame, folder: Path) -> float:
    test[["text"]].to_csv(folder / "new.csv", index=False)
    (folder / "answers.csv").unlink(missing_ok=True)
    apply.predict(model, folder / "new.csv", folder / "answers.csv")
    given = pd.read_csv(folder / "answers.csv", dtype=str)["prediction"]
    return 100 * float((given.to_numpy() == test["label"].to_numpy()).mean())


def comparison(bench: Bench) -> Iterator[Measurement]:
    """``adapterbook compare`` with no flags, on every core."""
    train, test = _tables(bench)
    with _workplace(bench, "comparison") as folder:
        rmtree(out := folder / "out", ignore_errors=True)  # only a whole run can be timed
        (data := folder / "data").mkdir(exist_ok=True)
        train.to_csv(data / "train.csv", index=False)
        test.to_csv(data / "test.csv", index=False)
        words, start = ["compare", str(data), "--out", str(out)], time.perf_counter()
        if bench.smoke:
            cli.app([*words, "--scale", "smoke", "--methods", "lora"], standalone_mode=False)
        else:
            variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
            subprocess.run([sys.executable, "-m", "adapterbook", *words], env=variables, check=True)
        seconds, runs = time.perf_counter() - start, pd.read_csv(out / "results.csv")
        (handed,) = runs[runs["saved"] == runs["saved"].dropna().max()].itertuples()
        scores = runs.groupby("method", sort=False)["test"].agg(list).to_dict()
        scores |= {"majority": [handed.floor], "handed over": [handed.test]}
    setting = (
        f"{_model(bench)}, {len(train)} training and {len(test)} test rows, "
        f"{runs['steps'].max()} steps, {handed.method} handed over"
    )
    yield Measurement(name="accuracy", setting=setting, unit="percent", samples=scores)
    yield Measurement(name="time", setting=f"{os.cpu_count()} cores", samples={"all": [seconds]})


def monthly(bench: Bench) -> Iterator[Measurement]:
    """Each month, ``train --from`` the month before, with only the new intents' rows."""
    parts, test, setting = _months(bench)
    earlier, scale = None, "smoke" if bench.smoke else None
    with (
        _workplace(bench, "monthly") as folder,
        patch.object(budget, "DEMO", MONTH),
        patch.object(Planner, "machine"),
        patch.object(Planner, "timed", lambda planner, *_: planner.fixed()),
    ):
        for month, rows in enumerate(parts, 1):
            rows.to_csv(data := folder / f"{month}.csv", index=False)
            apply.train(data, out := folder / str(month), start=earlier, scale=scale)
            earlier = out
        samples = {"train --from": [_accuracy(out, test, folder)]}
    yield Measurement(name="accuracy", setting=setting, unit="percent", samples=samples)


@torch.no_grad()
def monthly_frozen(bench: Bench) -> Iterator[Measurement]:
    """The class means of all those months' rows, on the same model as it is."""
    parts, test, setting = _months(bench)
    rows, base = pd.concat([*parts, test]), load_base(_model(bench), "regression")
    encoder, width = Texts(base.processor, 128), base.model.config.hidden_size
    examples = encoder.encode(Dataset.from_dict({"text": list(rows["text"])}))
    features = torch.empty(len(rows), 2, width)
    for picked in grouped(examples.tokens(), 2048):
        batch = encoder.collate([examples.rows[at] for at in picked])
        tokens, mask = base.model.base_model(**batch)[0], batch["attention_mask"][..., None]
        features[picked] = torch.stack([tokens[:, 0], (tokens * mask).sum(1) / mask.sum(1)], 1)
    labels, known, samples = torch.tensor(pd.factorize(rows["label"])[0]), -len(test), {}
    for name, x in zip(("first token", "mean of tokens"), features.unbind(1), strict=True):
        moments = Moments.of(x[:known], labels[:known], int(labels.max()) + 1)
        for rule, head in {"cosine": normalize(moments.means), "whitened": moments.rows()}.items():
            right = (x[known:] @ head.T).argmax(1) == labels[known:]
            samples[f"{name}, {rule}"] = [100 * int(right.sum()) / len(right)]
    yield Measurement(name="accuracy", setting=setting, unit="percent", samples=samples)
