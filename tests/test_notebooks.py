"""Every notebook of the book runs at smoke scale, and is stored clean."""

import os
import re

import papermill
import pytest
from jupyter_client.provisioning import local_provisioner

from adapterbook.book import stored
from adapterbook.runs import Record
from adapterbook.runs.parameters import SESSION, Overrides
from toy_book import CHECKOUT
from warm import WarmKernel

NOTEBOOKS = stored.find(CHECKOUT)
NO_WORKERS = {SESSION: {"workers": 0}}


@pytest.fixture
def nbval(tmp_path, monkeypatch, capsys):
    """Run a copy of a notebook with smoke parameters, since nbval takes none."""
    monkeypatch.setattr(local_provisioner, "launch_kernel", WarmKernel)
    monkeypatch.chdir(tmp_path)

    def run(root, path, runs):
        names = stored.parameter_names(stored.read(root / path))
        assert "scale" in names, f"{path} needs a cell tagged 'parameters' that sets scale"
        wanted = {"scale": "smoke", "results_dir": str(runs)}
        parameters = {name: value for name, value in wanted.items() if name in names} | NO_WORKERS
        copy = tmp_path / path.name
        papermill.execute_notebook(root / path, copy, parameters, prepare_only=True)
        monkeypatch.setenv("ADAPTERBOOK_ROOT", str(root))
        flags = ["--nbval-lax", "--nbval-current-env", "-q", "-x", "-p", "no:cacheprovider"]
        return pytest.main([*flags, str(copy)]), capsys.readouterr().out

    return run


@pytest.fixture
def shared_runs(tmp_path_factory):
    """One store for this test run's notebooks, since the sections of a chapter share runs."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "notebook-runs"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=str)
def test_runs_at_smoke_scale(path, nbval, shared_runs):
    code, output = nbval(CHECKOUT, path, shared_runs)
    assert code == pytest.ExitCode.OK, output


@pytest.mark.parametrize("path", NOTEBOOKS, ids=str)
def test_is_stored_clean(path):
    assert stored.blemishes(stored.read(CHECKOUT / path)) == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=str)
def test_uses_every_parameter(path):
    notebook = stored.read(CHECKOUT / path)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    rest = " ".join(c.source for c in code if c not in stored.tagged(notebook, "parameters"))
    common = {"scale", *Overrides.model_fields} if "globals()" in rest else set()
    assert set(stored.parameter_names(notebook)) <= {*re.findall(r"\w+", rest), *common}


def test_the_books_records_are_whole_and_hold_no_smoke_run():
    models = {Record.read(path).spec.model for path in CHECKOUT.glob("book/results/*.json")}
    assert not [model for model in models if model.startswith("tiny/") or os.path.isabs(model)]


def test_a_broken_method_fails_nbval(book, nbval, tmp_path):
    settings = book / "notebooks" / "toy.yml"
    settings.write_text(settings.read_text().replace("act: noisy", "no_such_option: 1"))
    code, output = nbval(book, *stored.find(book), tmp_path / "runs")
    assert code == pytest.ExitCode.TESTS_FAILED
    assert "no_such_option" in output
