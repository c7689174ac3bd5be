"""Set-up shared by all tests: no network, one thread, and a throw-away book."""

import gc
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

# Its import closes the streams of all loggers so far. After Rouge's, that is a stream of pytest's.
with suppress(ImportError):  # the GPU tests run without it
    import submitit  # noqa: F401

os.environ.update(HF_HUB_OFFLINE="1", MPLBACKEND="Agg")
_ASSETS = TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = _ASSETS.name
os.environ.setdefault("OMP_NUM_THREADS", "1")
for variable in ("ADAPTERBOOK_DATA", "ADAPTERBOOK_ROOT"):
    os.environ.pop(variable, None)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU tests on the CPU")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every imported object
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("rehearse"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _blank_model_cards():
    """PEFT compiles a template each time that it saves, which takes longer than the saving."""
    from huggingface_hub import ModelCard

    with patch.object(ModelCard, "from_template", lambda *_, **__: ModelCard("---\n{}\n---\n")):
        yield


@pytest.fixture
def book(tmp_path, monkeypatch):
    """A book with one chapter, ``toy``, as the working directory."""
    from adapterbook.runs.workers import stop_workers
    from toy_book import make_book

    root = make_book(tmp_path / "my book")
    monkeypatch.chdir(root)
    yield root
    stop_workers()


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Replace training, here and in every new process. Call it for ``(key, pid)`` of each run."""
    from fake_training import fake_train

    log = tmp_path / "trained.log"
    log.touch()
    monkeypatch.setenv("FAKE_TRAINING_LOG", str(log))
    monkeypatch.setenv("PYTHONPATH", str(Path(fake_train.__file__).parent), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "adapterbook.runs.training", fake_train)
    return lambda: [(key, int(pid)) for key, pid in map(str.split, log.read_text().splitlines())]


@pytest.fixture
def shown(monkeypatch):
    """Collect what is displayed, as the one cell of a notebook."""
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
    (cell,) = notebook.cells

    def display(data, raw, metadata=None):
        cell.outputs.append(nbformat.from_dict({"data": data, "metadata": metadata or {}}))

    monkeypatch.setattr("IPython.display.display", display)
    return notebook
