"""Writing into a folder that holds a user's files."""

import pytest

from adapterbook.runs.written import Written


def put(folder, content, **options):
    lines = []
    with Written(folder, lines.append) as written:
        written.put("page", content, **options)
    return lines


def contents(folder):
    return (folder / "page").read_bytes(), [p.read_bytes() for p in folder.glob("replaced/*/page")]


def test_an_untouched_file_is_replaced_in_silence(tmp_path):
    assert put(tmp_path, b"first") == put(tmp_path, b"second") == []
    assert contents(tmp_path) == (b"second", [])


@pytest.mark.parametrize(
    ("content", "stays", "expected"),
    [
        (b"first", None, (b"mine", [])),
        (b"second", None, (b"second", [b"mine"])),
        (b"second", True, (b"mine", [])),
        (b"first", False, (b"first", [b"mine"])),
    ],
)
def test_an_edit_stays_or_is_moved_aside(content, stays, expected, tmp_path):
    put(tmp_path, b"first")
    (tmp_path / "page").write_bytes(b"mine")
    (line,) = put(tmp_path, content, stays=stays)
    assert "page" in line
    assert contents(tmp_path) == expected


def test_edits_within_one_second_are_all_kept_even_with_a_damaged_list(tmp_path):
    for edit in (b"a", b"b", b"c"):
        (tmp_path / "page").write_bytes(edit)
        (tmp_path / ".written.json").write_text("{")
        put(tmp_path, b"ours")
    assert sorted(contents(tmp_path)[1]) == [b"a", b"b", b"c"]


def test_pruning_takes_only_untouched_files(tmp_path):
    with Written(tmp_path, print) as written:
        for name in ("wanted", "old", "edited"):
            written.put(name, b"ours")
        for name in ("edited", "added"):
            (tmp_path / name).write_text("mine")
        written.prune(["wanted"])
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"wanted", "edited", "added"}
