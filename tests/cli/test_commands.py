import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import nbformat
import psutil
import pytest

import adapterbook.__main__ as entry
from adapterbook import cli
from adapterbook.book import stored
from adapterbook.runs import places
from adapterbook.runs.estimate import total_steps
from adapterbook.runs.store import Store
from toy_book import CELLS, CHECKOUT, gone, record, snapshot, wait_until, write_notebook

pytestmark = pytest.mark.usefixtures("book", "trained")
TOY = "notebooks/toy.ipynb"


@pytest.fixture
def command(capfd):
    def call(line, code=0):
        with pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        text = "".join(capfd.readouterr())
        assert stop.value.code == code, text
        return text

    return call


def merging(command):
    rows = json.loads(command("claims --json"))
    assert len(rows) == 53
    return next(row for row in rows if row["id"] == "coto.merging")


def test_run_claims_and_build_use_the_users_results_and_leave_the_book_alone(book, command):
    before, untested = snapshot(book), merging(command)
    assert untested["verdict"] == "untested"
    assert {untested[key] for key in ("effect", "interval", "seeds", "notebook")} == {None}

    assert "toy, tuning: 6/6 runs 100%" in command("run toy -p seeds 4 -p fresh false")
    command("run --scale smoke")
    found = merging(command)
    assert (found["verdict"], found["seeds"], found["notebook"]) == ("supported", 4, TOY)
    assert "1 supported" in command("claims")
    assert stored.blemishes(stored.read(book / "_runs" / TOY)) == ["injected parameters"]

    (domain := book / "_build/html/CNAME").parent.mkdir(parents=True)
    domain.write_text("mine")
    assert command("build") == f"{book / '_build/html/index.html'}\n"
    page = book / "_build/html/notebooks/toy.html"
    assert ">3.45<" in page.read_text()
    front = (book / "_build/html/book/index.html").read_text().replace("\N{NO-BREAK SPACE}", " ")
    assert "53 claims: 1 supported, 52 untested" in front
    (row,) = [row for row in front.split("<tr") if "verdict supported" in row]
    assert all(part in row for part in ("CoTo &gt; LoRA", "+3.", "n = 4", "notebooks/toy.html"))
    assert (snapshot(book), domain.read_text()) == (before, "mine")

    (book / "book/index.md").write_text("# Front page\n\n[lost](nowhere.md)\n")
    assert "nowhere" in command("build", code=1)
    assert page.exists()

    write_notebook(book / TOY, [*CELLS, "edited = True"])
    assert merging(command)["verdict"] == "untested"


def test_a_published_chapter_rebuilds_alike_without_training(book, command, trained):
    command("run --publish --fresh")
    published, count = snapshot(book), len(trained())
    assert len(list(book.glob("book/results/*.json"))) == count == 12
    assert stored.blemishes(stored.read(book / TOY)) == []
    assert stored.read(book / "_runs" / TOY) == stored.read(book / TOY)
    shutil.rmtree(book / "_runs")
    assert merging(command)["verdict"] == "supported"
    write_notebook(edited := book / "notebooks" / ".mine.ipynb", ["mine = True"])
    mine = edited.read_text()
    (book / "_runs" / TOY).parent.mkdir(parents=True)
    edited.rename(book / "_runs" / TOY)
    command("run --publish")
    assert (snapshot(book), len(trained())) == (published, count)
    assert [path.read_text() for path in book.glob(f"_runs/replaced/*/{TOY}")] == [mine]


@pytest.mark.parametrize(
    ("data", "tasks"),
    [
        ({"name": "digits", "tasks": 5}, 5),
        ({"name": "digits", "tasks": 5, "first_tasks": 2}, 2),
        ({"name": "long_sequence/order_5"}, 15),
        ({"name": "glue/rte+glue/qnli", "first_tasks": 5}, 2),
    ],
)
def test_a_run_is_priced_by_all_its_tasks(data, tasks):
    one = record().spec
    assert total_steps(one.but(data=one.data.but(**data))) == tasks * one.training.steps > 0


def test_a_dry_run_lists_and_prices_but_trains_nothing(book, command, trained, monkeypatch):
    monkeypatch.setattr("adapterbook.book.chapters.memory", lambda device: 2 * 10**9)
    needs_results = "lab.tune(lab.spec('lora')).best.outcome.curves['loss']"
    write_notebook(book / TOY, [*CELLS[:2], needs_results, *CELLS[2:]])
    text = command("run --dry-run -p steps 20")
    assert text.count("coto on generated/images") == 6
    assert text.count("about 1.0 GB of the device's 2 GB\n") == 6
    assert text.count("about 3.0 GB of the device's 2 GB, TOO MUCH") == 6
    assert "12 runs to train, about 12 min" in text  # 12 runs of 20 steps, at 3 s a step
    assert trained() == []
    assert not (book / "_runs").exists()
    timed = record(r=2, act="noisy")  # 2 s a step, and 1 s besides
    for precision in ("fp32", "bf16"):  # new seeds take this machine's fastest
        Store.open().put(timed.but(spec=timed.spec.but(precision=precision)))
    assert command("run --dry-run -p steps 20").count("about 41 s") == 6


def test_a_dry_run_finds_a_gated_model(book, command, trained):
    assert command("run --dry-run --scale paper", code=2).count("It is gated.") == 1


def test_a_dry_run_follows_a_grid_that_was_widened(book, command, trained):
    at_an_edge = "lab.final(lab.tune(lab.specs('lora'), [1e-4, 1e-3]))"
    write_notebook(book / TOY, [*CELLS[:2], at_an_edge])
    assert command("run --dry-run").count("validation") == 2
    command("run")
    count = len(trained())
    assert count > 2 + 3  # the grid and the seeds
    assert f"{count} of {count} runs are on record" in command("run --dry-run")


def test_a_failed_notebook_stops_no_other_and_leaves_no_output(book, command):
    write_notebook(book / "notebooks/broken.ipynb", [CELLS[0], "1 / 0"])
    assert "ZeroDivisionError" in command("run", code=1)
    assert [path.name for path in book.glob("_runs/notebooks/*")] == ["toy.ipynb"]


@pytest.mark.parametrize("how", ["interrupt", "kill"])
def test_a_stopped_command_leaves_no_process_and_no_notebook(book, trained, how):
    settings = book / "notebooks/toy.yml"
    settings.write_text(settings.read_text().replace("noisy", "hold"))
    line = [sys.executable, "-m", "adapterbook", "run"]
    with subprocess.Popen(line, start_new_session=True) as process:
        wait_until(trained)
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        if how == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: all(map(gone, [process.pid, *family])))
    assert len(family) >= 2
    assert process.returncode != 0
    assert not (book / "_runs/notebooks").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run tyo", "Did you mean 'toy'"),
        ("run -p sedes 2", "Did you mean 'seeds'"),
        ("run -p seeds", "has no value"),
        ("run -p seeds -1", "greater than 0"),
        ("run --dry-run -p rank high", "rank: Input should be a valid integer"),
        ("run --scale smok", "Did you mean 'smoke'"),
        ("run --scale smoke --publish", "refuses smoke"),
        ("run -p scale smoke --publish", "refuses smoke"),
        ("run -p seeds 1 --publish", "changes seeds"),
        ("run --slurm cluster=local --slurm partiton=gpu", "Did you mean 'partition'"),
        ("run --slurm cluster=local --slurm time=1:00:00", "whole number of minutes"),
        ("run --results-dir book", "overwrite"),
        ("verify", "No stored run"),
        ("init _toc.yml", "is a file"),
    ],
)
def test_bad_input_is_one_message(command, line, message):
    text = command(line, code=2)
    assert message in text
    assert "Traceback" not in text


def test_plain_papermill_finds_the_book_from_elsewhere_and_refuses_a_misspelling(book, tmp_path):
    def papermill(*words):
        line = [sys.executable, "-m", "papermill", book / TOY, "out.ipynb", "-p", *words]
        # Under this variable, a kernel would not capture its stderr as it usually does.
        env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "Did you mean 'steps'" in papermill("stpes", "5").stderr
    done = papermill("steps", "5")
    assert done.returncode == 0
    assert "toy, tuning: 6/6 runs 100%" in done.stderr
    records = [json.loads(path.read_text()) for path in book.glob("_runs/results/*")]
    assert {fields["spec"]["training"]["steps"] for fields in records} == {5}
    assert stored.blemishes(stored.read(tmp_path / "out.ipynb")) == [
        "injected parameters",
        "timestamps",
    ]


@pytest.mark.parametrize(
    ("kind", "fields", "found"),
    [
        ("error", {"ename": "KeyError"}, "a stored KeyError"),
        ("display_data", {"metadata": {"adapterbook": {"scale": "smoke"}}}, "smoke scale"),
        ("stream", {"name": "stderr", "text": "careful"}, "a warning"),
        ("stream", {"text": " 40%|####  | 4/10"}, "a progress bar"),
        ("stream", {"text": "saved to /home/someone/x"}, "a path"),
    ],
)
def test_blemishes_are_found_and_the_worst_stop_a_build(book, command, kind, fields, found):
    notebook = stored.read(book / TOY)
    notebook.cells[-1].outputs = [nbformat.v4.new_output(kind, **fields)]
    (blemish,) = stored.blemishes(notebook)
    assert found in blemish
    if kind != "stream":
        stored.write(notebook, book / TOY)
        assert found in command("build", code=2)


def test_verify_retrains_elsewhere_and_notices_a_difference(command, trained, monkeypatch):
    store = Store.open()
    for seed in range(3):
        store.put(record(seed))
    before = [path.read_text() for path in store.paths()]
    assert command("verify --sample 2 --workers 0").count("matches") == len(trained()) == 2
    monkeypatch.setenv("FAKE_DRIFT", "3")
    assert command("verify --sample 9 --workers 0", code=1).count("DIFFERS") == 3
    assert [path.read_text() for path in store.paths()] == before


@pytest.mark.parametrize("name", ["gtsrb", "dtd10/banded", "dreambooth/dog"])
def test_verify_passes_over_samples_that_no_reader_can_get(command, name):
    made = record()
    Store.open().put(made.but(spec=(spec := made.spec.but(data={"name": name}))))
    assert "No stored run" in command("verify", code=2)
    assert "no public source" in command(f"verify {spec.key}", code=2)


def test_init_overwrites_nothing(book, command):
    (book / "copy").mkdir()
    (book / "copy/_config.yml").write_text("mine")
    assert "left 1 that" in command("init copy")
    assert (book / "copy/_config.yml").read_text() == "mine"
    assert places.is_book(book / "copy")


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "adapterbook", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "pandas", "pydantic", "papermill"}


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr(entry, "EXTRA", ("not_installed_here",))
    with pytest.raises(SystemExit, match="2"):
        entry.main()
    assert "[book]" in capsys.readouterr().err


def test_a_wheel_built_from_the_sdist_carries_the_book(book, tmp_path):
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, book)
    shutil.copytree(CHECKOUT / "lib", book / "lib", ignore=shutil.ignore_patterns("*.egg-info"))
    line = [sys.executable, "-P", "-m", "build", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(line, capture_output=True, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    wanted = [*snapshot(book), book / "_config.yml", book / "_toc.yml"]
    assert {f"adapterbook/_book/{path.relative_to(book)}" for path in wanted} <= names
