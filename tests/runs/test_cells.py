"""Code that a notebook defines reaches the workers, and decides the key."""

import json
import runpy

import pytest

from adapterbook.errors import InputError
from adapterbook.runs import Record, Study, cells
from toy_book import CHECKOUT, record, write_notebook

SCRIPT = """
import math
from statistics import fmean, median

raise_if_sent = open
SCALE = 2
scores = object()


def doubled(value):
    return SCALE * value


def spread(values):
    '''A docstring.'''
    scores = [doubled(value) for value in values]  # a comment
    return math.floor(fmean(scores))
"""


def code(tmp_path, text=SCRIPT):
    (path := tmp_path / f"script_{len(list(tmp_path.iterdir()))}.py").write_text(text)
    return cells.of_function(runpy.run_path(str(path))["spread"])


def test_a_function_travels_with_what_it_uses_and_no_more(tmp_path):
    module = code(tmp_path).run()
    assert module.spread([1, 2.5]) == 3
    assert {name for name in vars(module) if "__" not in name} == {
        *("math", "fmean", "SCALE", "doubled", "spread")
    }


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("A docstring.", "Another.", True),
        ("  # a comment", "", True),
        ("raise_if_sent = open", "other = 1", True),
        (
            "import math\nfrom statistics import fmean,",
            "import math, os\nfrom statistics import fmean,",
            True,
        ),
        ("SCALE = 2", "SCALE = 3", False),
        ("SCALE = 2", "for SCALE in (2, 3): pass", False),
        ("SCALE * value", "SCALE + value", False),
        ("import fmean, median", "import median as fmean", False),
    ],
)
def test_the_hash_follows_the_meaning(tmp_path, old, new, same):
    assert old in SCRIPT
    assert (code(tmp_path).hash == code(tmp_path, SCRIPT.replace(old, new)).hash) == same


def test_a_decorator_travels_too(tmp_path):
    script = "from functools import cache\n@cache\ndef spread(value):\n    return [value]"
    spread = code(tmp_path, script).run().spread
    assert spread(1) is spread(1)


def test_what_cannot_travel_is_named(tmp_path):
    with pytest.raises(InputError, match="variable SCALE, which is a Fraction"):
        code(
            tmp_path, SCRIPT.replace("SCALE = 2", "import fractions\nSCALE = fractions.Fraction(2)")
        )
    with pytest.raises(InputError, match="with def"):
        cells.of_function(lambda run: {})


def test_an_edit_to_the_authors_own_module_changes_the_hash_and_the_result(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    script = "def spread(values):\n    from my_measures import pick\n    return pick(values)\n"
    found = []
    for choice in ("min", "sorted"):
        (tmp_path / "my_measures.py").write_text(f"pick = {choice}\n")
        made = code(tmp_path, script)
        found.append((made.hash, made.run().spread([2, 1])))
    assert [result for _, result in found] == [1, [1, 2]]
    assert found[0][0] != found[1][0]


def test_a_name_stands_for_the_cell_as_it_was_last_saved(book):
    def save(value):
        source = f"STEP = {value}\ndef mine(run):\n    return {{'step': STEP}}"
        write_notebook(book / "notebooks/toy.ipynb", ["scale = None", source])

    index = book / "book/studies.csv"
    save(1)
    index.write_text("kind,name,file,recorded\nstudy,mine,notebooks/toy.ipynb,\n")
    first = Study(name="mine").code
    index.write_text(index.read_text().strip() + first)
    assert Study(name="mine").code is None
    save(2)
    assert (edited := Study(name="mine").code) not in (None, first)
    assert [cells.from_key("mine", key).run().mine(0)["step"] for key in (None, edited)] == [1, 2]
    assert Study(name="pruning").code is None  # the installed book has it


def test_the_books_studies_are_those_that_its_records_were_made_with():
    """After an edit, publish new records or, if no result can change, update book/studies.csv."""
    published = set()
    for path in CHECKOUT.glob("book/results/*.json"):
        if study := json.loads(path.read_bytes())["spec"].get("study"):
            published.add((study["name"], study.get("code")))
    now = {name: cells.of_name(name) for name in cells.entries("study")}
    unpublished = [name for name in now if (name, cells.in_key(name, now[name])) not in published]
    assert {name: now[name].hash for name in unpublished} == {}


def test_the_hash_does_not_depend_on_the_version_of_python(tmp_path):
    script = "def spread(a, *b, c=1.0):\n    return f'{a:g}', [x for x in b if x]"
    assert code(tmp_path, script).hash == "e3f02cbc51c42827"


def test_a_record_opens_without_its_method_or_its_study(tmp_path):
    made = record()
    method = {"name": "long_gone", "version": 3, "code": "0123"}
    spec = made.spec.but(method=method, study={"name": "lost", "version": 1})
    (path := tmp_path / f"{spec.key}.json").write_text(made.but(spec=spec).text())
    assert Record.read(path).spec == spec
