"""A comparison's folder, after the user or the disk has been at it."""

import codecs
import csv
import errno
import json
import os
import runpy
import shutil
from pathlib import Path

import pytest
import transformers

from adapterbook import cli
from adapterbook.compare import Comparison, arms, compare, plan
from adapterbook.data import user
from adapterbook.errors import InputError
from adapterbook.runs import RunsFailed, budget, training
from adapterbook.runs.estimate import Speed
from adapterbook.runs.training import models

DATA, WEIGHTS = "=größe;@日本.csv", "adapter_model.safetensors"
ADAPTER = Path("out/adapter")
TIMED = plan.Planner.machine


def write_rows(path, word="word", answer=None):
    rows = [
        (f"{word * (1 + i % 5)} {i}", f"{answer} {i}" if answer else "ab"[i % 2]) for i in range(40)
    ]
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def untimed(planner, *_):
    return budget.Machine(dict.fromkeys(planner.request.methods, Speed(1, 1e-4, 1e-4)), 1)


def again(**options):
    return compare(DATA, **{"scale": "smoke", "methods": "lora", "out": "out", **options})


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def save_model(scale=1.0):
    model = transformers.AutoModel.from_config(models.tiny_config("tiny/roberta"))
    model.embeddings.LayerNorm.weight.data *= scale
    model.save_pretrained("model")
    models.tiny_tokenizer("tiny/roberta").save_pretrained("model")


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan.Planner, "machine", untimed)
    monkeypatch.setattr(budget, "SMOKE", budget.SMOKE.but(trials=1, seeds=1))
    monkeypatch.setattr(Comparison, "pictures", lambda _: {})
    write_rows(DATA)


def test_a_rerun_leaves_every_addition_and_edit_in_place():
    again()
    for name in ("adapter/notes.md", "recommended/notes.md", "data/notes.md", "notes.md"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    for name in ("load.py", "results.csv", "report.html", "adapter/labels.json"):
        with Path("out", name).open("a") as file:
            file.write("\n")
    before = files("out")
    assert again().has_adapter
    assert files("out") == before


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:200], lambda data: data[:-99] + bytes(99)],
    ids=["cut", "overwritten"],
)
@pytest.mark.parametrize("name", [WEIGHTS, "run.json", "adapter_config.json"])
def test_a_damaged_run_never_replaces_a_sound_adapter(name, damage):
    again()
    before = files(ADAPTER)
    for path in Path("out/runs/weights").glob(f"*/adapter/{name}"):
        path.write_bytes(damage(path.read_bytes()))
    assert again().has_adapter
    assert files(ADAPTER) == before


@pytest.mark.parametrize("runs_too", [False, True])
def test_a_damaged_adapter_is_restored_or_trained_again(runs_too, capsys):
    score = again().saved["adapter"].score
    sound = (ADAPTER / WEIGHTS).read_bytes()
    os.truncate(ADAPTER / WEIGHTS, 200)
    if runs_too:
        shutil.rmtree("out/runs/weights")
    with pytest.raises(InputError, match=WEIGHTS):
        runpy.run_path("out/load.py")
    again()
    assert ("weights are missing" in capsys.readouterr().out) == runs_too
    assert (ADAPTER / WEIGHTS).read_bytes() == sound
    runpy.run_path("out/load.py")
    assert float(capsys.readouterr().out.split()[0]) == score


def test_an_edited_config_gives_what_a_new_folder_would():
    save_model()
    again(model="model")
    old, config = (ADAPTER / WEIGHTS).read_bytes(), Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    again(model="model")
    new = again(model="model", out="new").folder / "adapter" / WEIGHTS
    assert old != (ADAPTER / WEIGHTS).read_bytes() == new.read_bytes()
    assert old in files("out").values()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_of_the_model_is_named(name):
    save_model()
    again(model="model")
    os.truncate(f"model/{name}", 50)
    with pytest.raises(InputError, match=f"{name} is cut short"):
        again(model="model")


@pytest.mark.parametrize(
    ("scale", "message"), [(float("nan"), r"model\.safetensors"), (1e38, "model outputs NaN")]
)
def test_a_model_that_outputs_nan_is_refused(scale, message, monkeypatch):
    monkeypatch.setattr(plan.Planner, "machine", TIMED)
    save_model(scale)
    with pytest.raises(InputError, match=message):
        again(model="model")


def test_a_full_disk_names_the_file_and_the_comparison_goes_on_later(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):  # noqa: PT012
        patch.setattr(os, "fsync", full)
        cli.main(["compare", DATA, "--scale", "smoke", "--methods", "lora", "--out", "out"])
    assert (
        f"No space left on device: '{Path('out/plan.json').resolve()}'" in capsys.readouterr().err
    )
    assert again().has_adapter


def test_a_disk_that_fills_up_is_not_taken_for_one_methods_failure(monkeypatch):
    real = training.train

    def train(spec, *rest):
        if spec.method.name == "lora":
            raise OSError(errno.ENOSPC, "No space left on device", "somewhere")
        return real(spec, *rest)

    monkeypatch.setattr(training, "train", train)
    with pytest.raises(RunsFailed, match="No space left on device: 'somewhere'"):
        again()


def test_the_table_suits_a_spreadsheet():
    again()
    assert Path("out/results.csv").read_bytes().startswith(codecs.BOM_UTF8)
    with open("out/results.csv", encoding="utf-8-sig", newline="") as file:
        rows = [(row["method"], row["data"]) for row in csv.DictReader(file)]
    assert rows == [(method, "'=größe;'@日本.csv") for method in ("frozen", "lora")]


@pytest.mark.parametrize(
    ("word", "answer", "model"),
    [
        ("café", None, "all-MiniLM-L12-v2"),
        ("слово", None, "paraphrase-multilingual-MiniLM-L12-v2"),
        ("word", "a reply in words", "t5-small"),
        ("word", "a reply in {braces}", "SmolLM2-135M"),
        ("word", "日本語 の 答え", "SmolLM2-135M"),
    ],
)
def test_the_default_model_can_read_and_write_the_data(word, answer, model):
    options = user.Options(task="generation" if answer else None)
    tasks, _ = user.load(write_rows("rows.csv", word, answer), options)
    assert Path(arms.default_model(tasks, False)).name == model


def test_a_folder_goes_on_with_its_model_whatever_the_default():
    again(model="tiny/bert")
    assert again().plan.request.model == "tiny/bert"
