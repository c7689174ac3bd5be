"""The record store: the user's own folder in front of the book's."""

from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock

from adapterbook.runs.files import write_whole
from adapterbook.runs.places import book_root, own_folder
from adapterbook.runs.record import Record
from adapterbook.runs.spec import Frozen, Spec

Note = Literal["lock", "log", "steps", "error", "fresh"]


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
        write_whole(self.folder / "results" / f"{record.spec.key}.json", record.text())

    def workdir(self, spec: Spec) -> Path:
        """Return the folder for a run's checkpoints and its trained adapter."""
        return self.folder / "weights" / spec.key

    def adapter(self, spec: Spec) -> Path:
        """Return the folder that a finished run leaves its weights in."""
        return self.workdir(spec) / "adapter"

    def note(self, spec: Spec, kind: Note) -> Path:
        """Return the path of one of the small files through which workers report on a run."""
        (self.folder / "state").mkdir(parents=True, exist_ok=True)
        return self.folder / "state" / f"{spec.key}.{kind}"

    def claim(self, spec: Spec) -> BaseFileLock:
        """Return the lock on a run. The operating system frees it if its holder dies."""
        return FileLock(self.note(spec, "lock"))
