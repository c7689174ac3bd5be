"""Whether a record still describes what its spec would compute here.

A key covers the names of the data and the model, and not what they hold. What is not on this
machine cannot be checked, and its records stand: so the book redraws with nothing downloaded.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from adapterbook.data.task import short_hash
from adapterbook.errors import InputError, OtherRowsError
from adapterbook.runs import cells, inputs
from adapterbook.runs.files import joint_hash
from adapterbook.runs.record import Record
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store

_COPY_SECONDS = 5  # within which a copy of a model gets its small files, after its weights


class Checker:
    """Checks a store's records. It looks at each folder once, so make one for each batch."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._parts = cache(inputs.data_files)
        self._stamp = cache(lambda name: inputs.stamp(self._files(name)))
        self._contents = cache(lambda name: joint_hash(self._files(name)))
        self._revision = cache(inputs.revision)
        self._probes = cache(cells.edited_probes)

    def stale(self, spec: Spec) -> bool:
        """Say whether the spec has a record, and something that it was made from has changed."""
        if not (path := self.store.locate(spec.key)):
            return False
        record = Record.read(path)
        return (
            self._model_changed(record, path)
            or self._rows_changed(spec, record)
            # Code that recorded no attention left this option to PEFT, which may have ignored it.
            or ("layers_to_transform" in spec.method.options and not record.outcome.attention)
            or (
                not spec.study
                and self._probes(spec.probes) != record.outcome.data.get("probes", {})
            )
            or (spec.study is not None and self._study_changed(spec, record, path))
        )

    def study_inputs(self, spec: Spec) -> dict[str, str]:
        """Hash what a study reads here: its runs' results, and data and models."""
        assert spec.study
        found = {}
        for run in spec.runs:
            if record := self.store.get(run):
                found[f"run {run.key}"] = short_hash(record.result)
        for name in (*(run.data.name for run in spec.runs), *_other_data(spec)):
            if self._files(name):
                found[f"data {name}"] = self._contents(name)
        network = spec.study.options.get("network")
        if isinstance(network, str) and Path(network).is_dir():
            found["network"] = self._revision(Path(network))
        return found

    def _files(self, name: str) -> list[Path]:
        return [path for part in self._parts(name).values() for path in part if path.is_file()]

    def _model_changed(self, record: Record, path: Path) -> bool:
        folder, outcome = Path(record.spec.model), record.outcome
        if not folder.is_dir():
            return False
        weights, _, settings = self._revision(folder).partition("+")
        if weights != outcome.model_revision:
            return True
        if "model_settings" in outcome.data:
            return settings != outcome.data["model_settings"]
        # With no hash on record, an edit shows as a file newer than the record and the weights.
        tensors, others = inputs.model_files(folder)
        return _newest(others) > max(_newest([path]), _newest(tensors) + _COPY_SECONDS)

    def _rows_changed(self, spec: Spec, record: Record) -> bool:
        name, was = spec.data.name, record.outcome.data.get("fingerprint")
        if was is None or not self._files(name):
            return False
        try:
            return inputs.fingerprint(spec, self._stamp(name)) != was
        except OtherRowsError:
            return False  # the record stands for the book's rows, which are not here
        except InputError:
            if all(self._parts(name).values()):
                raise
            return False  # some of its sets are neither here nor within reach

    def _study_changed(self, spec: Spec, record: Record, path: Path) -> bool:
        if any(map(self.stale, spec.runs)):
            return True
        published = path.parent == self.store.book
        was: Any = record.outcome.data.get("inputs")
        if was is not None:
            now = self.study_inputs(spec)
            return any(was.get(name) != value for name, value in now.items())
        # With no hashes on record, it stands while no run has been replaced by a different one.
        for run in spec.runs:
            earlier = [path.with_stem(run.key)] if published else self.store.earlier(run)
            results = [Record.read(each).result for each in earlier if each.is_file()]
            if (latest := self.store.get(run)) and any(r != latest.result for r in results):
                return True
        if published:
            return False
        first = self.store.get(spec.runs[0])  # whose result the study's outcome repeats
        if first and record.finished and first.result != record.result:
            return True
        others = [file for name in _other_data(spec) for file in self._files(name)]
        return _newest(others) > _newest([path])


def _other_data(spec: Spec) -> list[str]:
    """Name the data sets that a study's options ask for."""
    options = spec.study.options if spec.study else {}
    data = options.get("data")
    names = options.get("text"), data.get("name") if isinstance(data, dict) else None
    return [name for name in names if isinstance(name, str)]


def _newest(paths: Iterable[Path]) -> float:
    return max((path.stat().st_mtime for path in paths), default=0.0)
