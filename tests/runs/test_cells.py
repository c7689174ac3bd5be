"""Code that a notebook defines reaches the workers, and decides the key."""

import json
import runpy

import pytest

from adapterbook.errors import InputError
from adapterbook.runs import Record, Study, cells
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from toy_book import CHECKOUT, record, spec, write_notebook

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


def test_an_edit_reaches_through_a_package_and_outdates_code_that_was_read_before(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "my_package").mkdir()
    (package / "__init__.py").write_text("from .inner import K\ndef value():\n    return K\n")
    script = "def spread():\n    import my_package\n    return my_package.value()"
    (package / "inner.py").write_text("K = 1")
    first = code(tmp_path, script)
    assert first.run().spread() == 1
    (package / "inner.py").write_text("K = 22")
    assert code(tmp_path, script).run().spread() == 22
    with pytest.raises(InputError, match=r"inner\.py.*has changed"):
        first.run()


@pytest.mark.parametrize(
    "script",
    [
        "def h(): return 1\nif True:\n    def h(): return 7\ndef spread(): return h()",
        "from math import pi\nfor pi in (6, 7): pass\ndef spread(): return pi",
        "def spread(): return 7\nkept = spread\ndef spread(): return 1\nspread = kept",
    ],
)
def test_what_is_sent_is_what_the_names_now_hold(tmp_path, script):
    assert code(tmp_path, script).run().spread() == 7


@pytest.mark.parametrize(
    "script",
    [
        "S = 1\ndef spread(share=S): return share\nS = 2",
        "class C:\n    share = 0.5\nC.share = 0.9\ndef spread(): return C.share",
        "class C:\n    def f(self): return 1\n"
        "if True:\n    class C:\n        def f(self): return 2\n"
        "def spread(): return C().f()",
    ],
)
def test_what_its_source_would_not_build_is_refused(tmp_path, script):
    with pytest.raises(InputError, match="no longer what its source builds"):
        code(tmp_path, script)


def test_an_edited_probe_outdates_the_runs_that_it_measured(book, trained):
    (book / "book/studies.csv").write_text("kind,name,file,recorded\nprobe,mine,notebooks/p.py,\n")
    runner, probed = Runner(Store.open(), Session(workers=0)), spec().but(probes=["mine"])
    for body, count in (("{}", 1), ("{}  # a comment", 1), ("{'edited': 1}", 2)):
        (book / "notebooks/p.py").write_text(f"def mine(bench):\n    return {body}")
        runner.run([probed])
        assert len(trained()) == count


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
    assert cells.edited_probes(cells.entries("probe")) == {}


def test_the_hash_does_not_depend_on_the_version_of_python(tmp_path):
    script = "def spread(a, *b, c=1.0):\n    return f'{a:g}', [x for x in b if x]"
    assert code(tmp_path, script).hash == "e3f02cbc51c42827"


def test_a_record_opens_without_its_method_or_its_study(tmp_path):
    made = record()
    method = {"name": "long_gone", "version": 3, "code": "0123"}
    spec = made.spec.but(method=method, study={"name": "lost", "version": 1})
    (path := tmp_path / f"{spec.key}.json").write_text(made.but(spec=spec).text())
    assert Record.read(path).spec == spec
