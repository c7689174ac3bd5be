"""Writing into a folder that is the user's too, so that nothing of theirs is lost."""

import hashlib
import json
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock

from adapterbook.runs.files import file_hash, write_whole

_LIST, _LOCK = ".written.json", ".written.lock"
_MOST_LINES = 10


def set_aside(path: Path, folder: Path) -> Path:
    """Move a file or folder from within ``folder`` to ``folder/replaced/TIME``, and say where."""
    now, name = time.strftime("%Y%m%d-%H%M%S"), path.relative_to(folder)
    places = (folder / "replaced" / (f"{now}-{n}" if n else now) / name for n in count())
    target = next(place for place in places if not place.exists())
    target.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(target)


class Written:
    """A folder, with the hash of each file as it was last written. Use it as a context manager.

    A file that no longer has its hash, or never had one, is the user's. It is left alone while
    there is nothing new to write there, and is otherwise moved under ``replaced``.

    Args:
        folder: Where the files lie.
        say: Takes a line on each file of the user's.
    """

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self.folder, self.say = folder, say
        self.hashes: dict[str, str] = {}
        self._moved: list[Path] = []
        self._lock = FileLock(folder / _LOCK)

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        with suppress(OSError, ValueError, TypeError):  # then every file counts as the user's
            self.hashes = dict(json.loads((self.folder / _LIST).read_bytes()))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if len(self._moved) > _MOST_LINES:
            self.say(f"Moved {len(self._moved):,} earlier files to {self.folder / 'replaced'}.")
        else:
            for path in self._moved:
                self.say(f"Moved the earlier {path.name} to {path}.")
        try:
            write_whole(self.folder / _LIST, json.dumps(self.hashes, indent=1) + "\n")
        except OSError:
            if not failure:  # the first error says more
                raise
        finally:
            self._lock.release()

    def assume(self, name: str, content: bytes) -> None:
        """Take this for what was last written to a file, if no hash says otherwise."""
        self.hashes.setdefault(name, hashlib.sha256(content).hexdigest())

    def put(self, name: str, content: bytes, *, stays: bool | None = None) -> None:
        """Write a file.

        Args:
            name: Its path within the folder.
            content: What it should hold.
            stays: Whether a version of the user's keeps its place. By default, it does so if
                ``content`` is what was last written.
        """
        path, new = self.folder / name, hashlib.sha256(content).hexdigest()
        if not path.is_file() or file_hash(path) != new:
            if self._is_theirs(name):
                if self.hashes.get(name) == new if stays is None else stays:
                    self.say(f"Kept {path}, which was changed. Delete it to have it written again.")
                    return
                self.move(name)
            write_whole(path, content)
        self.hashes[name] = new

    def move(self, name: str) -> None:
        """Move a file under ``replaced``, if it exists."""
        if (path := self.folder / name).exists():
            self._moved.append(set_aside(path, self.folder))
        self.hashes.pop(name, None)

    def prune(self, wanted: Collection[str]) -> None:
        """Delete the files that were written, are as they were, and are not ``wanted``."""
        for name in set(self.hashes) - set(wanted):
            if not self._is_theirs(name):
                (self.folder / name).unlink(missing_ok=True)
                del self.hashes[name]

    def _is_theirs(self, name: str) -> bool:
        path = self.folder / name
        return path.exists() and (path.is_dir() or file_hash(path) != self.hashes.get(name))
