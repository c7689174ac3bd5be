"""The record store: the user's own folder in front of the book's."""

import json
import shutil
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock

from adapterbook.runs.files import damaged, file_hash, write_whole
from adapterbook.runs.places import book_root, own_folder
from adapterbook.runs.record import Record
from adapterbook.runs.spec import Frozen, Spec
from adapterbook.runs.written import set_aside

Note = Literal["lock", "log", "steps", "error", "fresh"]
_HASHES = "hashes.json"


class Store(Frozen):
    """Records are read from ``folder/results`` and then ``book``, and written to the first."""

    folder: Path
    book: Path | None = None

    @classmethod
    def open(cls, results_dir: str | Path | None = None) -> "Store":
        """Open the store of the book in use."""
        root = book_root()
        return cls(folder=own_folder(root, results_dir), book=root / "book" / "results")

    def _folders(self) -> list[Path]:
        return [self.folder / "results", *([self.book] if self.book else [])]

    def locate(self, key: str) -> Path | None:
        """Return the file that holds a record, if there is one."""
        paths = (folder / f"{key}.json" for folder in self._folders())
        return next((path for path in paths if path.is_file()), None)

    def paths(self) -> list[Path]:
        """List every record's file. Where both folders hold a run, both files are listed."""
        return [path for folder in self._folders() for path in sorted(folder.glob("[!.]*.json"))]

    def get(self, spec: Spec) -> Record | None:
        """Return the spec's record, if there is one."""
        path = self.locate(spec.key)
        # The spec as asked for differs from the stored one only in knowing its data's folder.
        return Record.read(path).model_copy(update={"spec": spec}) if path else None

    def put(self, record: Record) -> None:
        """Write a record to the user's folder."""
        write_whole(self._own(record.spec), record.text())

    def retire(self, spec: Spec) -> None:
        """Move the user's record of a run, if there is one, under ``replaced``."""
        if self._own(spec).is_file():
            set_aside(self._own(spec), self.folder)

    def earlier(self, spec: Spec) -> list[Path]:
        """List the files that :meth:`retire` has moved."""
        return list(self.folder.glob(f"replaced/*/results/{spec.key}.json"))

    def _own(self, spec: Spec) -> Path:
        return self.folder / "results" / f"{spec.key}.json"

    def workdir(self, spec: Spec) -> Path:
        """Return the folder for a run's checkpoints and its trained adapter."""
        return self.folder / "weights" / spec.key

    def adapter(self, spec: Spec) -> Path:
        """Return the folder that a finished run leaves its weights in."""
        return self.workdir(spec) / "adapter"

    def seal(self, spec: Spec) -> None:
        """Note the hash of each file that a run has left, by which damage and edits will show."""
        write_whole(self.workdir(spec) / _HASHES, json.dumps(self._hashes(spec), indent=1))

    def sealed(self, spec: Spec) -> dict[str, str] | None:
        """Return what :meth:`seal` noted, by path within the run's folder."""
        try:
            return dict(json.loads((self.workdir(spec) / _HASHES).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def has_weights(self, spec: Spec) -> bool:
        """Say whether a finished run's weights are here, and sound."""
        if (sealed := self.sealed(spec)) is not None:
            return self.adapter(spec).is_dir() and sealed.items() <= self._hashes(spec).items()
        adapter = self.adapter(spec)
        files = [adapter / "run.json", *self.workdir(spec).rglob("*.*")]
        if (adapter / "adapter_model.safetensors").exists():
            files.append(adapter / "adapter_config.json")
        return any(adapter.glob("*.safetensors")) and not damaged(files)

    def clear(self, spec: Spec, *, keep: bool) -> None:
        """Remove a run's folder. If it was changed, or with ``keep``, it moves to ``replaced``."""
        if not (workdir := self.workdir(spec)).is_dir() or not any(workdir.iterdir()):
            return
        if keep or self.sealed(spec) != self._hashes(spec):
            set_aside(workdir, self.folder)
        else:
            shutil.rmtree(workdir)

    def _hashes(self, spec: Spec) -> dict[str, str]:
        workdir = self.workdir(spec)
        files = (path for path in workdir.rglob("*") if path.is_file() and path.name != _HASHES)
        return {path.relative_to(workdir).as_posix(): file_hash(path) for path in sorted(files)}

    def note(self, spec: Spec, kind: Note) -> Path:
        """Return the path of one of the small files through which workers report on a run."""
        (self.folder / "state").mkdir(parents=True, exist_ok=True)
        return self.folder / "state" / f"{spec.key}.{kind}"

    def claim(self, spec: Spec) -> BaseFileLock:
        """Return the lock on a run. The operating system frees it if its holder dies."""
        return FileLock(self.note(spec, "lock"))
