"""What a notebook uses to ask for runs."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

from adapterbook.errors import InputError, unknown
from adapterbook.runs import cells
from adapterbook.runs.files import validated
from adapterbook.runs.machine import gpus
from adapterbook.runs.parameters import Overrides, Session, check_injected, interpret, mark
from adapterbook.runs.places import book_root
from adapterbook.runs.record import Record
from adapterbook.runs.registry import registration
from adapterbook.runs.runner import Runner
from adapterbook.runs.settings import Arm, Settings, load_settings, merged, settings_file
from adapterbook.runs.spec import FIRST_PILOT, Spec, Study
from adapterbook.runs.store import Store
from adapterbook.runs.tuning import Tuning, tune


class Lab:
    """A chapter at one scale: its settings, with the notebook's parameters applied.

    A parameter that is ``None`` overrides nothing.

    Args:
        chapter: Names ``notebooks/CHAPTER.yml`` or ``notebooks/CHAPTER/settings.yml``.
        scale: ``smoke``, ``cpu`` (the default) or ``paper``.
        seeds: How many seeds a final comparison has.
        model: A model's name on the hub, or its folder.
        dataset: A data set's name.
        steps: Optimiser steps for each task. Methods set to take no steps still take none.
        lr: One learning rate for every method, in place of the grid that tuning tries.
        rank: The rank of every method that has one. A rank that :meth:`spec` is given, or that an
            entry with ``keep_rank`` has, stays as it is. So does LoRA's alpha.
        batch_size: Examples in one optimiser step.
        precision: ``fp32``, ``bf16`` or ``auto``. With ``auto``, a seed that is on record keeps its
            precision, and a new one takes bf16 if its device has the instructions.
        device: ``cpu``, ``cuda`` or ``mps``. Left out, it is the CPU while the notebook asks for
            just what the book shows, so that the book rebuilds from its records on any machine.
            With ``fresh``, the ``paper`` scale or any other override, it is a CUDA device if
            there is one. A run's key holds its device, so a GPU run never gets a CPU record.
        fresh: Retrain each run once, even if it is on record.
        results_dir: Where records and weights go, in place of ``_runs``.
        workers: Runs at a time. With 0, they are trained in this process.
        **extra: Overrides of the settings' ``extra`` values.

    Attributes:
        scale: The scale's name.
        settings: The settings, with overrides applied.
        extra: The values particular to the chapter.
        device: The kind of device that runs use.
    """

    def __init__(
        self,
        chapter: str,
        *,
        scale: str | None = None,
        seeds: int | None = None,
        model: str | None = None,
        dataset: str | None = None,
        steps: int | None = None,
        lr: float | None = None,
        rank: int | None = None,
        batch_size: int | None = None,
        precision: str | None = None,
        device: str | None = None,
        fresh: bool | None = None,
        results_dir: str | Path | None = None,
        workers: int | None = None,
        **extra: Any,
    ) -> None:
        check_injected()
        self.chapter, self.scale = chapter, interpret("scale", scale) or "cpu"
        stored = load_settings(settings_file(book_root(), chapter), self.scale)

        values = (seeds, model, dataset, steps, lr, rank, batch_size, precision, device, fresh)
        common = dict(zip(Overrides.model_fields, (*values, results_dir), strict=True))
        extra |= {name: common.pop(name) for name in stored.extra if name in common}
        read = {name: interpret(name, value) for name, value in common.items()}
        given = self._given = validated(Overrides, read, "Bad parameter")
        self.extra: dict[str, Any] = dict(stored.extra)
        for name, value in extra.items():
            if name not in self.extra:
                raise unknown("parameter", name, ["scale", *common, *self.extra])
            self.extra[name] = _override(name, stored.extra[name], value)
        self.settings = _overridden(stored.but(extra=self.extra), given)

        session = Session.current()
        if workers is not None:
            session = validated(Session, {**dict(session), "workers": workers}, "Bad parameter")
        self._runner = Runner(Store.open(given.results_dir), session, bool(given.fresh))
        as_printed = self.scale == "cpu" and self.settings == stored and not given.fresh
        self.device = self._choose_device(given.device, as_printed)
        self._announce()

    @classmethod
    def of(cls, chapter: str, variables: Mapping[str, Any], **extra: Any) -> Self:
        """Open a chapter with a notebook's parameters: ``Lab.of("coto", globals())``.

        Args:
            chapter: As for :class:`Lab`.
            variables: Holds ``scale``, ``seeds`` and the other parameters that every chapter has.
            **extra: The chapter's own parameters.
        """
        common = {name: variables.get(name) for name in ("scale", *Overrides.model_fields)}
        return cls(chapter, **common | extra)

    def spec(self, label: str, **changes: Any) -> Spec:
        """Build the spec of an entry in the settings' ``methods``, or of a registered method.

        Args:
            label: The entry or method.
            **changes: Fields of :class:`Spec`, and ``options`` for the method's. A dict is merged
                into what the settings give: ``lab.spec("lora", training={"lr": 1e-3})``.
        """
        settings, given = self.settings, self._given
        arm = settings.methods.get(label) or _with_rank(Arm(), label, given.rank)
        fields: dict[str, Any] = {
            "protocol": settings.protocol,
            "model": settings.model,
            "data": {**dict(settings.data), **arm.data},
            "method": {
                "name": arm.name or label,
                "options": merged(arm.options, changes.pop("options", {})),
            },
            "training": {**dict(settings.training), **arm.training},
            "device": self.device,
            "precision": settings.precision,
            "probes": arm.probes,
        }
        fields = merged(fields, changes)
        if size := given.batch_size:
            training = dict(fields["training"])
            fields["training"] = training | _in_batches(size, training["accumulate"])
        spec = validated(Spec, fields, f"The spec of {label}")
        if given.steps is not None and spec.training.steps:
            spec = spec.but(training=spec.training.but(steps=given.steps))
        data = spec.data.but(name=given.dataset or spec.data.name)
        return spec.but(data=data, precision=given.precision or spec.precision)

    def specs(self, *labels: str, **changes: Any) -> dict[str, Spec]:
        """Build the specs of several entries, by default all of them, under their labels."""
        return {label: self.spec(label, **changes) for label in labels or self.settings.methods}

    def run(self, specs: Iterable[Spec]) -> list[Record]:
        """Return each spec's record, training only those whose record is missing or stale."""
        return self._run(specs, "training")

    @overload
    def tune(
        self,
        specs: Spec,
        rates: Sequence[float] | None = None,
        *,
        first_tasks: int | None = None,
        by: str | None = None,
        forgets: bool = False,
    ) -> Tuning: ...
    @overload
    def tune(
        self,
        specs: Mapping[str, Spec],
        rates: Sequence[float] | None = None,
        *,
        first_tasks: int | None = None,
        by: str | None = None,
        forgets: bool = False,
    ) -> dict[str, Tuning]: ...
    def tune(
        self,
        specs: Spec | Mapping[str, Spec],
        rates: Sequence[float] | None = None,
        *,
        first_tasks: int | None = None,
        by: str | None = None,
        forgets: bool = False,
    ) -> Tuning | dict[str, Tuning]:
        """Choose learning rates on validation data, with equal trials for each method.

        Args:
            specs: One spec, or several by label. Several share the workers.
            rates: The grid. By default, each label's ``rates`` in the settings, or the scale's.
            first_tasks: In a sequence, stop each trial after this many tasks. The tuned spec
                still has them all.
            by: What chooses the rate, in place of the settings' ``tune_by`` or, under protocol 2,
                of ``validation_loss``.
            forgets: A fall in score may be forgetting, so the rate just below it can be chosen.
        """
        if isinstance(specs, Spec):
            name = specs.method.name
            one = {name: specs}
            return self.tune(one, rates, first_tasks=first_tasks, by=by, forgets=forgets)[name]
        settings = self.settings
        if self._given.lr:
            rates = [self._given.lr]
        grids = {
            label: [float(rate) for rate in rates]
            if rates is not None
            else settings.methods.get(label, Arm()).rates or settings.rates
            for label in specs
        }
        run = partial(self._run, stage="tuning")
        by = by or ("validation_loss" if settings.protocol == 2 else settings.tune_by)
        widen, always = settings.widen, settings.always_widen
        return tune(run, specs, grids, widen, first_tasks, always, by, forgets)

    def pilot(self, specs: Mapping[str, Spec | Tuning], seeds: int = 2) -> dict[str, list[Record]]:
        """Run each spec on validation data and pilot seeds, for :func:`~adapterbook.report.gate`.

        Args:
            specs: Specs by label, or what :meth:`tune` returned.
            seeds: How many pilot seeds. The first is the one that tuning used.
        """
        if self.settings.protocol != 2:
            raise InputError(f"Pilots need `protocol: 2` in the settings of {self.chapter}.")
        return self._repeat(specs, range(FIRST_PILOT, FIRST_PILOT + seeds), "validation", "pilots")

    def final(
        self, specs: Mapping[str, Spec | Tuning], seeds: int | None = None
    ) -> dict[str, list[Record]]:
        """Run each spec with the same seeds, and score it on test data.

        Args:
            specs: Specs by label, or what :meth:`tune` returned.
            seeds: Fewer seeds than the settings give, for the lesser arms of a table.
        """
        count = min(seeds or self.settings.seeds, self.settings.seeds)
        return self._repeat(specs, range(count), "test", "final runs")

    def _repeat(
        self, specs: Mapping[str, Spec | Tuning], seeds: range, split: str, stage: str
    ) -> dict[str, list[Record]]:
        chosen = [spec.spec if isinstance(spec, Tuning) else spec for spec in specs.values()]
        batch = [spec.but(seed=seed, split=split) for spec in chosen for seed in seeds]
        records = iter(self._run(batch, stage))
        return {label: [next(records) for _ in seeds] for label in specs}

    def study(
        self,
        name: str | Callable[..., Mapping[str, Any]],
        runs: Mapping[str, Sequence[Record]],
        *,
        together: int = 1,
        **options: Any,
    ) -> dict[str, list[Record]]:
        """Measure trained weights, and return a record of each measurement.

        Results are in each record's ``outcome.probes``. A study that is on record needs no
        weights; otherwise, runs whose weights are not on this machine are trained again.

        Args:
            name: One of the book's :ref:`studies <studies>`, or a function of your own. The
                function is given each group's :class:`~adapterbook.runs.training.bench.Trained`
                runs and the options, and returns a dict. Editing it gives a new record.
            runs: Records by label, as :meth:`final` returns them.
            together: Cut each label's runs into groups of this many, which share no run, and
                measure each group. Its record has the seed of its first run.
            **options: The study's own.
        """
        if isinstance(name, str):
            code = cells.of_name(name)
        else:
            code, name = cells.of_function(name), name.__name__
        about = {"name": name, "code": cells.in_key(name, code), "options": options}
        specs: dict[str, list[Spec]] = {}
        for label, records in runs.items():
            if not 1 <= together <= len(records):
                raise InputError(
                    f"This {name} study takes {together} run(s) at a time, and {label} has "
                    f"{len(records)}. Raise seeds."
                )
            specs[label] = []
            for start in range(0, len(records) - together + 1, together):
                first, *others = (record.spec for record in records[start : start + together])
                study = {**about, "others": others}
                specs[label].append(first.but(study=validated(Study, study, f"The {name} study")))
        found = iter(self._run([spec for each in specs.values() for spec in each], name))
        return {label: [next(found) for _ in each] for label, each in specs.items()}

    def adapter(self, record: Record) -> Path:
        """Return the folder of a run's trained adapter, if it was trained on this machine."""
        folder = self._runner.store.adapter(record.spec)
        if not self._runner.store.has_weights(record.spec):
            raise InputError(
                f"The weights of run {record.spec.key} are not here, or are damaged: {folder}. "
                "The book keeps only records. Set fresh = True to train it."
            )
        return folder

    def _run(self, specs: Iterable[Spec], stage: str) -> list[Record]:
        return self._runner.run(specs, f"{self.chapter}, {stage}")

    def _choose_device(self, named: str | None, as_printed: bool) -> str:
        if named not in (None, "auto"):
            return str(named)
        if as_printed or self.scale == "smoke":
            return "cpu"
        if slurm := self._runner.session.slurm:  # the login node says nothing about the others
            asks = {"gres", "gpus_per_node", "gpus_per_task"} & set(slurm)
            return "cuda" if asks or self.scale == "paper" else "cpu"
        return "cuda" if gpus() else "cpu"

    def _announce(self) -> None:
        """Tell the reader the set-up, and mark the notebook with its scale and chapter."""
        settings = self.settings
        model = Path(settings.model).name if os.path.isabs(settings.model) else settings.model
        data = settings.data.name.replace("+", " + ")  # so that a sequence can wrap
        line = (
            f"Scale: {self.scale}. Model: {model}. Data: {data}. "
            f"Seeds: {settings.seeds}. Device: {self.device}."
        )
        mark("scale", self.scale, line, chapter=self.chapter)


def _overridden(settings: Settings, given: Overrides) -> Settings:
    """Apply the parameters that every chapter has."""
    training = settings.training
    if given.batch_size:
        training = training.but(**_in_batches(given.batch_size, training.accumulate))
    if given.steps is not None:
        training = training.but(steps=given.steps)
    arms = {label: _with_rank(arm, label, given.rank) for label, arm in settings.methods.items()}
    if given.lr:
        training = training.but(lr=given.lr)
        settings = settings.but(rates=[given.lr], widen=0)
        for label, arm in arms.items():
            arms[label] = arm.but(rates=None, training={**arm.training, "lr": given.lr})
    return settings.but(
        seeds=given.seeds or settings.seeds,
        model=given.model or settings.model,
        data=settings.data.but(name=given.dataset or settings.data.name),
        precision=given.precision or settings.precision,
        training=training,
        methods=arms,
    )


def _with_rank(arm: Arm, label: str, rank: int | None) -> Arm:
    if rank is None or arm.keep_rank:
        return arm
    return arm.but(options=arm.options | registration(arm.name or label).at_rank(rank))


def _in_batches(size: int, accumulate: int) -> dict[str, int]:
    return {"batch_size": size, "accumulate": min(accumulate, size)}


def _override(name: str, default: Any, value: Any) -> Any:
    """Return a chapter's own parameter, which must be of its default's type."""
    value = interpret(name, value, text=isinstance(default, str))
    if value is None:
        return default
    if type(default) is float and type(value) is int:
        return float(value)
    if default is not None and type(value) is not type(default):
        raise InputError(f"The parameter {name} takes a value like {default!r}, not {value!r}.")
    return value
