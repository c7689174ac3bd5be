"""``adapterbook train``: the floor and one method, by the stages of a comparison."""

import io
import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset, concatenate_datasets
from huggingface_hub import cached_assets_path

from adapterbook.apply.card import FILE, About, card
from adapterbook.compare import arms, outputs, plan
from adapterbook.compare.advice import complete, phrase, validation
from adapterbook.compare.arms import BASELINE, FLOOR
from adapterbook.compare.flow import MINUTES, Job, outside
from adapterbook.compare.result import SMOKE_WARNING, WEIGHTS, Comparison
from adapterbook.data import scoring
from adapterbook.data.cutting import sample, unseen
from adapterbook.data.task import Task, read_split, short_hash
from adapterbook.data.user.values import class_key
from adapterbook.errors import InputError
from adapterbook.runs import Record, RunsFailed
from adapterbook.runs.files import damaged, joint_hash, layout, write_whole
from adapterbook.runs.registry import METHODS
from adapterbook.runs.store import Store
from adapterbook.runs.written import Written

#: Holds the plan, the rows and the checkpoints until training ends.
_WORK = ".unfinished"
_WRITTEN = (*outputs.ADAPTER, FILE, "README.md")
_MOST_HELD = 2000  # validation rows of a task that are kept


def train(
    data: str | Path,
    out: str | Path,
    *,
    method: str | None = None,
    model: str | Path | None = None,
    minutes: float | None = None,
    start: str | Path | None = None,
    scale: str | None = None,
    device: str | None = None,
    say: Callable[[str], None] = print,
    **options: Any,
) -> dict[str, float]:
    """Train a model on some data, write it as a PEFT adapter, and return its scores.

    The same call goes on with training that was interrupted.

    Args:
        data: A file, a folder or a hub data set.
        out: The folder to write.
        method: A registered method. By default LoRA, or the floor if LoRA does not beat it.
        model: A model's name on the hub, or its folder. By default, a small one for the task.
        minutes: Fit the rows, steps and trials to this much time here. By default, 8.
        start: A folder that this function wrote, to go on from. It is the flag ``--from``.
        scale: ``smoke``, ``cpu`` (the default) or ``paper``.
        device: ``cpu``, ``cuda`` or ``mps``. By default, a CUDA device if there is one.
        say: Takes each line of the account.
        **options: How to read the data: the fields of :class:`adapterbook.data.user.Options`.

    Raises:
        InputError: If the data or an argument is faulty, or a file would be overwritten.
    """
    job, folder = Job.begin(scale, minutes, say), outside(out, data)
    job.single, work = True, folder / _WORK
    held: list[Dataset] = []
    if start is None:
        job.read(data, options)
        fresh, chosen = job.tasks, arms.named(method or BASELINE, job.tasks[0].kind)
    else:
        held, fresh = _read_more(job, Path(start).expanduser().resolve(), data, options)
        chosen, model = _same_model(job, method, model)
    if METHODS[chosen].baseline or METHODS[chosen].trains == "means":
        raise InputError(f"{chosen} is only for comparisons. Choose another --method.")
    methods = [FLOOR, chosen]
    if job.earlier and job.tasks[0].labels and not (held or method):
        say(f"The validation rows of {start} are not on this machine, so only its head changes.")
        methods = [FLOOR]
    request = job.request(list(dict.fromkeys(methods)), model, device)
    if job.earlier:
        request = request.but(start=joint_hash(sorted(job.earlier.folder.glob("*.safetensors"))))

    if (folder / FILE).exists():
        request.check((about := About.read(folder)).request, folder, "a model")
        _check_weights(folder)
        say(f"{folder} holds this model already.")
    else:
        _check_free(folder)
        runner = job.runner(Store(folder=work / "runs"), request, 0, fresh=False)
        planned = job.plan(request, work, runner, MINUTES)
        if job.earlier:  # it may have moved since an interruption
            now = {name: s.but(start=str(job.earlier.folder)) for name, s in planned.specs.items()}
            planned = planned.but(specs=now)
        result = job.carry_out(planned, work, runner)
        name, run = _choose(result, method and chosen)
        if not runner.store.has_weights(run.spec):
            runner.run([run.spec], "Weights", weights=True)
        about = _about(result, name, run, runner.store, held)
        files = outputs.adapter_files(run, job.tasks[-1].labels, runner.store)
        held += [sample(task, None, None, _MOST_HELD, 0).validation for task in fresh]
        _write(folder, files, about, card(about, run.spec, files), held, say)
    shutil.rmtree(work, ignore_errors=True)
    if (kept := held_out(about)).exists():
        say(f"For --from, the validation rows are kept apart from the model, in {kept}.")
    for line in about.account:
        say(line)
    return about.scores


def held_out(about: About) -> Path:
    """Return where a model's validation rows lie. They stay out of its folder, which is shared."""
    return cached_assets_path("adapterbook", "held-out") / short_hash(about.model_dump(mode="json"))


def _check_free(folder: Path) -> None:
    """Refuse a folder in which anything could be lost or hidden, unless training has begun."""
    if (folder / plan.FILE).exists() and (folder / "runs").exists():
        raise InputError(f"{folder} holds a comparison. Name another --out.")
    taken = [folder / name for name in _WRITTEN if (folder / name).exists()]
    taken += (folder / _WORK).glob("[!.]*")
    if taken and not (folder / _WORK / plan.FILE).exists():
        raise InputError(f"{taken[0]} would be overwritten. Name another --out.")


def _check_weights(folder: Path) -> None:
    found = [path for name in WEIGHTS if (path := folder / name).exists()]
    if bad := damaged(found or [folder / WEIGHTS[0]]):
        raise InputError(f"{bad} is missing or damaged. Restore it, or train into a new folder.")


def _read_more(
    job: Job, folder: Path, data: str | Path, options: dict[str, Any]
) -> tuple[list[Dataset], list[Task]]:
    """Read data for an earlier model. Return that model's held-out rows, and the new tasks."""
    from adapterbook.runs.training.saved import described

    about, (spec, problem, _) = About.read(folder), described(folder)
    _check_weights(folder)
    job.earlier = plan.Earlier(folder, spec, about.columns)
    job.read(data, options | {"task": options.get("task") or about.kind})
    paired = ["text_pair" in columns for columns in (about.columns, job.summary["columns"])]
    if job.tasks[0].kind != about.kind or (paired[0] != paired[1] and about.kind != "generation"):
        raise InputError(
            f"{folder} does {about.kind} on the columns {list(about.columns.values())}, unlike "
            f"{data}. Name the same roles with the flags, or leave out --from."
        )
    tasks = job.tasks = [_renumbered(task, problem.labels) for task in job.tasks]
    remedy = f"Restore it, or delete {held_out(about)}."
    held = [read_split(path, remedy) for path in sorted(held_out(about).glob("*.parquet"))]
    for task in tasks:  # a row that is trained on is no longer held out
        held = [rows for rows in (unseen(each, task.train) for each in held) if len(rows)]
    if problem.labels:
        new = len(tasks[-1].labels) - len(problem.labels)
        job.say(f"{folder} has {len(problem.labels):,} classes, and the data adds {new:,}.")
        # The old and the new classes share one head, so all of them judge it.
        rows = concatenate_datasets([*held, tasks[0].validation])
        job.tasks = [replace(tasks[0], validation=rows), *tasks[1:]]
        job.summary["splits"]["validation"] += sum(map(len, held))
    return held, tasks


def _renumbered(task: Task, known: tuple[str, ...]) -> Task:
    """Put a task's new classes after the known ones. Another spelling makes no class new."""
    if not task.labels:
        return task
    spelt = {class_key(label): label for label in known}
    own = [spelt.get(class_key(label), label) for label in task.labels]
    numbers = {label: at for at, label in enumerate(dict.fromkeys([*known, *own]))}

    def renumber(rows: Dataset) -> Dataset:
        column = [numbers[own[label]] for label in rows["label"]]
        return rows.remove_columns("label").add_column("label", column)

    splits = {name: getattr(task, name) for name in ("train", "validation", "test")}
    renumbered: Any = {name: rows and renumber(rows) for name, rows in splits.items()}
    return replace(task, labels=tuple(numbers), **renumbered)


def _same_model(job: Job, method: str | None, model: str | Path | None) -> tuple[str, str]:
    """Return the method and the model that go on from an earlier folder."""
    assert job.earlier
    folder, spec = job.earlier.folder, job.earlier.spec
    if model and spec.model not in (str(model), str(Path(model).expanduser().resolve())):
        raise InputError(f"{folder} was trained on {spec.model}. Leave out --model.")
    had = None if spec.method.name == FLOOR else spec.method.name
    chosen = arms.named(method or had or BASELINE, job.tasks[0].kind)
    if had and chosen not in (had, FLOOR):
        raise InputError(f"{folder} was trained with {had}. Leave out --method.")
    return chosen, spec.model


def _choose(result: Comparison, asked: str | None) -> tuple[str, Record]:
    """Return the method that was asked for, or else the winner, and its run."""
    done = complete(result.trials.final)
    if (name := asked or result.winner) not in done or result.trials.errors:
        causes = " ".join(result.cautions())
        raise RunsFailed(f"Training did not finish. {causes}".strip())
    return name, done[name][0]


def _about(result: Comparison, name: str, run: Record, store: Store, held: list[Dataset]) -> About:
    """Put a run's score beside the floors, and say what it keeps of the earlier model's."""
    done, found = complete(result.trials.final), run.outcome.metrics
    scores = {"validation": validation(run), "constant": found["floor_validation"]}
    lines = result.cautions()
    for other, (each,) in done.items():
        scores["floor" if other == FLOOR else other] = validation(each)
    listed = [f"{phrase(other, each)} {validation(each):.1f}" for other, (each,) in done.items()]
    rows: Any = run.outcome.data["rows"]
    lines.append(
        f"On {rows['validation']:,} validation rows ({result.metric}): {'; '.join(listed)}; "
        f"the {result.constant[0].lower()} {scores['constant']:.1f}."
    )
    lines.append(f"The folder holds {phrase(name, run)}.")
    if name == FLOOR and len(done) > 1:
        lines[-1] = f"Training did not beat the floor. {lines[-1]}"
    if "test" in found:
        scores["test"] = found["test"]
        lines.append(f"On {rows['test']:,} rows of your test split it scores {found['test']:.1f}.")
    if held and run.spec.start:
        folders = Path(run.spec.start), store.adapter(run.spec)
        before, now = (_score(each, held, run.outcome.metric, run.spec.device) for each in folders)
        scores |= {"earlier_before": before, "earlier_now": now}
        what = "classes score" if result.summary["labels"] else "task scores"
        lines.append(
            f"The earlier {what} {now:.1f} on {sum(map(len, held)):,} validation rows, where the "
            f"earlier model scored {before:.1f}."
        )
    elif run.spec.start:
        lines.append("What it keeps of the earlier model is not known, without that one's rows.")
    if result.plan.request.scale == "smoke":
        lines.append(SMOKE_WARNING)
    kind, request, columns = result.summary["task"], result.plan.request, result.plan.columns
    return About(request=request, kind=kind, columns=columns, scores=scores, account=tuple(lines))


def _score(folder: Path, held: list[Dataset], metric: str, device: str) -> float:
    from adapterbook.runs.training.saved import fastest, in_use

    with in_use(folder, device) as learner, fastest(learner):
        answers = [answer for rows in held for answer in learner.predict(learner.encode(rows))]
    return scoring.score(metric, answers, [gold for rows in held for gold in scoring.gold(rows)])


def _write(
    folder: Path,
    files: dict[str, bytes],
    about: About,
    text: str,
    held: list[Dataset],
    say: Callable[[str], None],
) -> None:
    """Write the folder. Its last file marks it as complete."""
    run = json.loads(files["run.json"])
    del run["spec"]["data"]["folder"]  # neither place outlasts the training
    run["spec"].pop("start", None)
    held_out(about).mkdir(mode=0o700, exist_ok=True)
    for number, rows in enumerate(held, 1):
        pq.write_table(rows.with_format("arrow")[:], file := io.BytesIO())
        write_whole(held_out(about) / f"{number:03}.parquet", file.getvalue())
    with Written(folder, say) as written:
        for name, content in (files | {"run.json": json.dumps(run, indent=1).encode()}).items():
            written.put(name, content)
        written.put("README.md", text.encode(errors="replace"), stays=True)
        written.put(FILE, (layout(about.model_dump(mode="json")) + "\n").encode())
