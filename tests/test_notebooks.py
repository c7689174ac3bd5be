"""Every notebook of the book runs at smoke scale, and is stored clean."""

import os
import re
import shlex

import papermill
import pytest
from jupyter_client.provisioning import local_provisioner

from adapterbook import cli
from adapterbook.book import chapters, opening, stored
from adapterbook.runs import Record
from adapterbook.runs.parameters import SESSION, Overrides
from toy_book import CHECKOUT
from warm import WarmKernel

NOTEBOOKS = stored.find(CHECKOUT)
#: Under one token, `--fresh` trains only once a run that several notebooks share.
ONE_SESSION = {SESSION: {"workers": 0, "token": "tests"}}


@pytest.fixture
def nbval(tmp_path, monkeypatch, capsys):
    """Run a page's printed command at smoke scale, with nbval in the place of papermill."""
    monkeypatch.setattr(local_provisioner, "launch_kernel", WarmKernel)
    monkeypatch.chdir(tmp_path)

    def run(root, path, runs):
        notebook, asked = stored.read(root / path), []
        monkeypatch.setattr(chapters, "run_chapters", lambda *given, **_: asked.extend(given))
        _, *words = shlex.split(opening.command(path, notebook))
        with pytest.raises(SystemExit, match="0"):
            cli.main([*words, "--scale", "smoke"])
        named, parameters, *_ = asked
        assert stored.find(root, named) == [path]

        names = stored.parameter_names(notebook)
        assert "scale" in names, f"{path} needs a cell tagged 'parameters' that sets scale"
        assert set(parameters) <= set(names)
        parameters |= ONE_SESSION | ({"results_dir": str(runs)} if "results_dir" in names else {})
        copy = tmp_path / path.name  # since nbval takes no parameters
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
def test_its_command_runs_at_smoke_scale(path, nbval, shared_runs):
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
