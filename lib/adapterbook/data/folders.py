"""What a folder holds, without the litter that operating systems and editors leave in it."""

from collections.abc import Iterator
from pathlib import Path

IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm"),
)
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def listing(folder: Path) -> list[Path]:
    """Return a folder's own entries, in order."""
    found = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER)
    return sorted(found)


def walk(folder: Path, seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files in a folder and in all folders below it."""
    real = folder.resolve()
    if not any(above.is_relative_to(real) for above in seen):  # a link may lead back up
        for entry in listing(folder):
            yield from walk(entry, seen | {real}) if entry.is_dir() else [entry]
