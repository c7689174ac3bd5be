"""Every notebook of the book runs at smoke scale, and is stored clean."""

import os
import re
import subprocess
import sys

import nbformat
import papermill
import pytest

from adapterbook.book import stored
from adapterbook.runs import Record
from adapterbook.runs.parameters import SESSION
from toy_book import CHECKOUT

NOTEBOOKS = stored.find(CHECKOUT)
NO_WORKERS = {SESSION: {"workers": 0}}  # each would import torch once more
# Start as a worker does, or the Trainer's collection before each task walks every imported object.
START = "from adapterbook.runs.workers import _load_libraries; _load_libraries()"


def nbval(root, path, folder, runs):
    """Run a copy of a notebook with smoke parameters, since nbval takes none."""
    names = stored.parameter_names(stored.read(root / path))
    assert "scale" in names, f"{path} needs a cell tagged 'parameters' that sets scale"
    wanted = {"scale": "smoke", "results_dir": str(runs)}
    parameters = {name: value for name, value in wanted.items() if name in names}
    copy = papermill.execute_notebook(root / path, None, parameters | NO_WORKERS, prepare_only=True)
    if "results_dir" in names:
        copy.cells.insert(0, nbformat.v4.new_code_cell(START))
    nbformat.write(copy, folder / path.name)
    flags = ["--nbval-lax", "--nbval-current-env", "-q", "-x", "-p", "no:cacheprovider"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *flags, path.name],
        cwd=folder,
        env={**os.environ, "ADAPTERBOOK_ROOT": str(root)},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def shared_runs(tmp_path_factory):
    """One store for this test run's notebooks, since the sections of a chapter share runs."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "notebook-runs"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=str)
def test_runs_at_smoke_scale(path, tmp_path, shared_runs):
    done = nbval(CHECKOUT, path, tmp_path, shared_runs)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("path", NOTEBOOKS, ids=str)
def test_is_stored_clean(path):
    assert stored.blemishes(stored.read(CHECKOUT / path)) == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=str)
def test_uses_every_parameter(path):
    notebook = stored.read(CHECKOUT / path)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    rest = " ".join(c.source for c in code if c not in stored.tagged(notebook, "parameters"))
    assert set(stored.parameter_names(notebook)) <= set(re.findall(r"\w+", rest))


def test_the_books_records_are_whole_and_hold_no_smoke_run():
    models = {Record.read(path).spec.model for path in CHECKOUT.glob("book/results/*.json")}
    assert not [model for model in models if model.startswith("tiny/") or os.path.isabs(model)]


def test_a_broken_method_fails_nbval(book, trained, tmp_path):
    settings = book / "notebooks" / "toy.yml"
    settings.write_text(settings.read_text().replace("noisy", "raise"))
    done = nbval(book, *stored.find(book), tmp_path, tmp_path / "runs")
    assert done.returncode == 1
    assert "no luck" in done.stdout
    assert trained()
