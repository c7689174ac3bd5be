"""A run from end to end: data, model, each task in turn, scores, and the saved adapter."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from adapterbook.data import scoring
from adapterbook.data.cutting import sample
from adapterbook.data.task import Task, describe, short_hash
from adapterbook.errors import InputError
from adapterbook.runs.files import writing
from adapterbook.runs.precision import Precisions
from adapterbook.runs.record import Outcome, rounded
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import adapting, bf16, kept, process, saved
from adapterbook.runs.training.bench import Bench, probe
from adapterbook.runs.training.encoding import Examples, Row
from adapterbook.runs.training.evaluation import (
    Exam,
    answer,
    answer_losses,
    evaluate,
    fastest,
    floor,
    loss,
    mark,
    marks,
)
from adapterbook.runs.training.learner import Diverged, Problem
from adapterbook.runs.training.loop import fit
from adapterbook.runs.training.saved import Checkpoints, History

Progress = Callable[[int, int], None]


def train(spec: Spec, workdir: Path, progress: Progress | None = None) -> Outcome:
    """Train and score one run, going on from a checkpoint in ``workdir`` if there is one.

    Args:
        spec: What to run. Under ``torchrun``, every rank calls this with the same arguments.
        workdir: A folder for this run alone. The result is left in ``workdir / "adapter"``. Runs in
            folders side by side share their linear probes, in ``probes`` beside them.
        progress: Called with the steps done and the steps in all, over every task.
    """
    spec, device = Precisions().settle(spec), process.join(spec.device)
    with process.quiet(), kept.in_run(), process.PeakMemory(device) as memory, bf16.products(spec):
        return _Run(spec, Path(workdir), progress or (lambda done, total: None), memory).finish()


def _check_tasks(spec: Spec, tasks: list[Task], splits: list[str]) -> None:
    for task in tasks:
        scoring.check(task.metric)
        for split in ("train", *splits):
            if not getattr(task, split):
                raise InputError(f"{task.name} has no {split} rows in {spec.data.name}.")


class _Run:
    def __init__(
        self, spec: Spec, workdir: Path, progress: Progress, memory: process.PeakMemory
    ) -> None:
        self.spec, self.workdir, self.progress, self.memory = spec, workdir, progress, memory
        self.clock = time.perf_counter()
        adapting.check(spec)
        self.tasks = saved.tasks_of(spec)
        self.probes = {name: probe(name, spec, self.tasks[0].kind) for name in spec.probes}
        splits: list[str] = list(dict.fromkeys(["validation", spec.split]))
        _check_tasks(spec, self.tasks, splits)
        self.data = describe(self.tasks)
        self.learner = learner = saved.started(spec, Problem.of(self.tasks))
        if learner.probe and not spec.start:
            same = spec.model_dump(include={"model", "data", "device", "precision", "nudge"})
            same |= spec.training.model_dump(include={"blocks"})
            name = short_hash([same, self.data["split_hash"], learner.revision])
            learner.probe.shared = workdir.parent / "probes" / f"{name}.safetensors"
        identity = f"{spec.key} {self.data['fingerprint']} {learner.revision}"
        self.checkpoints = Checkpoints(workdir / "checkpoints", identity, learner)
        self.history, self.optimizer_state = self.checkpoints.restore()
        self.exams = {s: [Exam.of(learner, task, s) for task in self.tasks] for s in splits}

    def finish(self) -> Outcome:
        results: dict[str, Any]
        try:
            for index in range(self.history.task, len(self.tasks)):
                self._learn(index)
            results = {"status": "finished", **self._measure()}
        except Diverged:
            shutil.rmtree(self.workdir / "adapter", ignore_errors=True)
            results = {"status": "diverged", "sizes": self.learner.sizes()}
        self.checkpoints.clear()
        history = self._account()
        truncated = Counter(history.truncated)
        for exams in self.exams.values():
            truncated = sum((exam.examples.truncated for exam in exams), truncated)
        revision, _, settings = (self.learner.revision or "").partition("+")
        local = {"model_settings": settings} if settings else {}
        return Outcome(
            **results,
            metric=", ".join(sorted({task.metric for task in self.tasks})),
            floor_from="training rows" if self.spec.protocol == 2 else "scored rows",
            curves=self._curves(),
            data={**self.data, "truncated": dict(truncated), **local},
            model_revision=revision or None,
            optimizer=self.spec.training.optimizer if history.logs else None,
            attention=getattr(self.learner.core.config, "_attn_implementation", "own"),
            **history.model_dump(include={"train_seconds", "seconds", "peak_memory_bytes"}),
        )

    def _account(self, *, training: bool = False) -> History:
        """Add the time since the last call to the history, which outlives this process."""
        history, now = self.history, time.perf_counter()
        history.seconds += now - self.clock
        if training:
            history.train_seconds += now - self.clock
        history.peak_memory_bytes = max(history.peak_memory_bytes, self.memory.read())
        self.clock = now
        return history

    def _learn(self, index: int) -> None:
        """Train what is left of a task, then score every task so far."""
        learner, history = self.learner, self.history
        if index > history.task:
            learner.next_task()
            history.task, history.step, history.trained = index, 0, False
        if not history.trained:
            self._account()
            examples = learner.encode(self.tasks[index].train)
            learner.begin_task(examples, resumed=history.step > 0)
            if learner.steps:
                state, self.optimizer_state = self.optimizer_state, None
                more = self._replayed(index)
                rows = Examples(examples.rows + more) if more else examples
                training = self.spec.training
                every_row = training.steps * training.batch_size >= len(rows.rows)
                if not training.augment and (every_row or learner.probe):
                    rows = learner.lowered(rows)
                fit(learner, rows, self._on_step, start=history.step, optimizer_state=state)
            learner.end_task(examples)
            history.truncated = dict(Counter(history.truncated) + examples.truncated)
            history.trained = True
            self._account(training=True)
            if self.checkpoints.due():
                self.checkpoints.save(history, None)
        if self.spec.data.final_only and index + 1 < len(self.tasks):
            return
        exams = self.exams[self.spec.split][: index + 1]
        with fastest(learner):
            self.answers = answer(learner, exams)
        each, overall = mark(learner, exams, self.answers)
        history.scores.append(each)
        history.overall.append(overall)

    def _replayed(self, index: int) -> list[Row]:
        """Return the rows that are kept of the tasks before this one. They are always the same."""
        share, rows = self.spec.training.replay, []
        for task in self.tasks[:index] if share else ():
            count = math.ceil(share * len(task.train))
            rows += self.learner.encode(sample(task, None, count, None, self.spec.seed).train).rows
        return rows

    def _on_step(self, step: int, logs: dict[str, Any], optimizer: Optimizer) -> None:
        history, steps = self.history, self.learner.steps
        history.step, done = step, history.task * steps + step
        history.logs.append({name: rounded(value) for name, value in logs.items()})
        count = self.spec.training.snapshots
        if count and step * count // steps > (step - 1) * count // steps:
            self.learner.gather()
            if not process.ranks()[0]:
                with writing(folder := self.workdir / "snapshots" / str(done)):
                    self.learner.save_weights(folder)
        # The last step waits for the method to close its task.
        if step < steps and math.isfinite(logs["loss"]) and self.checkpoints.due():
            self.checkpoints.save(self._account(training=True), optimizer)
        self.progress(done, len(self.tasks) * steps)

    def _measure(self) -> dict[str, Any]:
        learner, split = self.learner, self.spec.split
        metrics: dict[str, float] = {split: self.history.overall[-1]}
        last, found = self.exams[split][-1], {}
        if split != "validation":
            with fastest(learner):
                metrics["validation"] = evaluate(learner, self.exams["validation"])[1]
        held = last.task.validation if split == "validation" else last.task.solved
        if last.metric in scoring.READERS and held is not None:
            with fastest(learner):
                metrics["answer_loss"], losses = answer_losses(learner, held)
            if self.spec.protocol == 2:
                found["answer_losses"] = losses.model_dump(mode="json")
        if self.spec.protocol == 2 and split == "validation":
            with fastest(learner):
                known = metrics.get("answer_loss") if len(self.tasks) == 1 else None
                metrics["validation_loss"] = known or loss(learner, self.exams[split])
        metrics |= {f"floor_{name}": floor(learner, exams) for name, exams in self.exams.items()}
        sizes = learner.sizes() | {"stored_bytes": saved.save(learner, self.workdir / "adapter")}
        bench = Bench(learner, self.spec)
        bench.exams = self.exams[split]
        found |= {name: measure(bench) for name, measure in self.probes.items()}
        if last.metric in scoring.READERS:
            found["sets"] = scoring.by_set(last.metric, self.answers[-1], last.gold, last.train)
        marked = self.spec.protocol == 2 or (self.spec.data.folder and split == "test")
        each = marks(learner, self.exams[split], self.answers) if marked else None
        return {"metrics": metrics, "sizes": sizes, "probes": found, "marks": each}

    def _curves(self) -> dict[str, Any]:
        logs = self.history.logs
        names = dict.fromkeys(["loss", *(name for step in logs for name in step)])
        curves: dict[str, Any] = {name: [step.get(name) for step in logs] for name in names}
        if len(self.tasks) > 1:
            curves |= {"scores": self.history.scores, "overall": self.history.overall}
        return curves
