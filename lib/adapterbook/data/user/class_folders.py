"""Images in a folder for each class, perhaps inside or around folders for the splits."""

from pathlib import Path

from adapterbook.data.folders import walk
from adapterbook.data.user.images import SUFFIXES
from adapterbook.data.user.names import split_of
from adapterbook.data.user.table import Table
from adapterbook.errors import InputError


def read_class_folders(root: Path, table: Table) -> None:
    """Add every image below a folder to the table, with the folder that names its class."""
    paths: dict[Path, list[str]] = {}  # for each image, the folders on the way to it
    for file in walk(root):
        if file.suffix.lower() in SUFFIXES:
            paths[file] = list(file.relative_to(root).parts[:-1])
        else:
            table.leave_out("not an image", file)
    splits = _take_splits(paths)
    for file in sorted(paths.keys() - splits.keys()):
        table.leave_out("file outside the split folders", file)
    for split in set(splits.values()):
        own = [paths[file] for file in splits if splits[file] == split and paths[file]]
        while own and all(len(path) > 1 and path[0] == own[0][0] for path in own):
            for path in own:  # one folder around all classes, as in train/images/cat
                del path[0]
    # With a/cat, a/dog and b/cat, either level may be the classes, so both are offered.
    nested = {tuple(paths[file][:2]) for file in splits if len(paths[file]) > 1}
    is_shared = 1 < len({inner for _, inner in nested}) < len(nested)
    is_doubtful = is_shared or any(split_of(outer) for outer, _ in nested)
    levels = ("folder", "subfolder") if is_doubtful else ("folder",)
    for file, split in splits.items():
        if paths[file]:
            table.add([("image", file), *zip(levels, paths[file], strict=False)], str(file), split)
        else:
            table.leave_out("file outside the class folders", file)
    if not table:
        raise InputError(
            f"{root} has no images in class folders (cat/1.jpg, or train/cat/1.jpg), and no train "
            "file. Folders named for splits are no classes. Sort the images so, or name a table."
        )
    used = {folder for file in paths for folder in file.parents}
    for outer in {root} | {file.parent.parent for file in paths if file.parent != root}:
        for folder in sorted(set(outer.glob("*/")) - used):
            table.leave_out("folder that is hidden or has no images", folder)
    table.read["format"] = "image folders"
    table.classes.update(levels)


def _take_splits(paths: dict[Path, list[str]]) -> dict[Path, str | None]:
    """Find the level of folders that is named for splits, and take it out of the paths."""
    for level in (0, 1):
        named = {path[level]: split_of(path[level]) for path in paths.values() if path[level:]}
        found = [split for split in named.values() if split]
        if len(set(found)) > 1 and 2 * len(found) >= len(named):  # trains alone may be a class
            inside = [file for file, path in paths.items() if path[level:] and named[path[level]]]
            return {file: named[paths[file].pop(level)] for file in inside}
    return dict.fromkeys(paths)
