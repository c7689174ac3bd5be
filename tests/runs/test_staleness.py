"""A record counts only while its data, its model and a study's runs are what they were."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from adapterbook.errors import InputError
from adapterbook.runs import Record, Study, training
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.staleness import Checker
from adapterbook.runs.store import Store
from adapterbook.runs.training import models
from toy_book import CHECKOUT
from training_specs import make, result

PETS = make("dinov2", data={"name": "pets"})
PRUNED = PETS.but(study=Study(name="pruning", options={"sparsity": [0.5]}))


def draw(folder, contrast):
    random = np.random.RandomState(0)
    for index in range(40):
        (own := folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.randint(0, 100, (8, 8, 3)) + contrast * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(own / f"{index}.png")


def save_model(folder, seed=0):
    torch.manual_seed(seed)
    transformers.AutoModel.from_config(models.tiny_config("tiny/roberta")).save_pretrained(folder)
    models.tiny_tokenizer("tiny/roberta").save_pretrained(folder)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def run(spec, folder="runs", **options):
    store = Store(folder=os.path.abspath(folder))
    return Runner(store, Session(workers=0)).run([spec], **options)[0]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(tmp_path / "data"))
    draw(tmp_path / "data" / "pets", 150)


@pytest.fixture
def keys(monkeypatch):
    """The key of each run that is trained."""
    real, seen = training.train, []
    monkeypatch.setattr(training, "train", lambda s, *rest: seen.append(s.key) or real(s, *rest))
    return seen


@pytest.fixture
def local(tmp_path):
    save_model(tmp_path / "model")
    return make("roberta").but(model="model")


def test_every_record_of_the_book_stands_with_no_data(tmp_path, monkeypatch):
    monkeypatch.delenv("ADAPTERBOOK_DATA")
    store = Store(folder=tmp_path, book=CHECKOUT / "book" / "results")
    checker, paths = Checker(store), store.paths()
    assert len(paths) > 2000
    assert [path.name for path in paths if checker.stale(Record.read(path).spec)] == []


def test_changed_data_is_trained_on_once_and_the_old_run_is_kept(tmp_path, keys):
    old = run(PETS)
    draw(tmp_path / "data" / "pets", 150)
    assert (run(PETS), len(keys)) == (old, 1)
    draw(tmp_path / "data" / "pets", 0)
    new = run(PETS)
    assert (run(PETS), len(keys)) == (new, 2)
    assert result(old.outcome) != result(new.outcome) == result(run(PETS, "anew").outcome)
    assert [Record.read(p) for p in tmp_path.glob("runs/replaced/*/results/*")] == [old]
    assert len(list(tmp_path.glob("runs/replaced/*/weights/*/adapter/*.safetensors"))) == 1

    shutil.rmtree(tmp_path / "data" / "pets")
    assert run(PETS) == new


def test_a_record_of_the_book_gives_way_to_other_data_and_is_not_touched(tmp_path):
    old = run(PETS, "book")
    store = Store(folder=tmp_path / "runs", book=tmp_path / "book" / "results")
    draw(tmp_path / "data" / "pets", 0)
    (new,) = Runner(store, Session(workers=0)).run([PETS])
    assert new.outcome.data["fingerprint"] != old.outcome.data["fingerprint"]
    assert Record.read(store.book / f"{PETS.key}.json") == old


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: save_model(folder, seed=1),
        lambda folder: edit(folder / "config.json", hidden_act="relu"),
        lambda folder: edit(folder / "tokenizer_config.json", truncation_side="left"),
    ],
    ids=["weights", "config", "tokenizer"],
)
def test_a_changed_model_is_trained_again(change, local, tmp_path, keys):
    run(local)
    (tmp_path / "model" / "README.md").write_text("notes")
    edit(tmp_path / "model" / "config.json")  # the same, in another layout
    run(local)
    assert len(keys) == 1
    change(tmp_path / "model")
    with pytest.raises(InputError, match="model has changed since"):
        training.score(tmp_path / "runs" / "weights" / local.key / "adapter")
    new = run(local)
    assert (run(local), len(keys)) == (new, 2)
    assert result(new.outcome) == result(run(local, "anew").outcome)


def test_a_record_with_no_hash_of_the_config_goes_by_the_files_times(local, tmp_path, keys):
    record, store = run(local), Store(folder=tmp_path / "runs")
    data = {name: value for name, value in record.outcome.data.items() if name != "model_settings"}
    store.put(record.but(outcome=record.outcome.but(data=data)))
    assert "model_settings" not in run(local).outcome.data
    edit(config := tmp_path / "model" / "config.json", hidden_act="relu")
    os.utime(config, (time.time() + 60,) * 2)
    assert run(local).outcome.data["model_settings"] != record.outcome.data["model_settings"]
    assert len(keys) == 2


@pytest.mark.parametrize("fields", [{"vocab_size": 999}, {"max_position_embeddings": 999}])
def test_a_config_that_does_not_fit_the_weights_is_refused(fields, local, tmp_path):
    edit(tmp_path / "model" / "config.json", **fields)
    with pytest.raises(InputError, match=r"embeddings.*config\.json"):
        models.load_base("model", "text_classification", ("a", "b"))


@pytest.mark.parametrize("run_first", [False, True])
def test_a_study_follows_its_data(run_first, tmp_path):
    old = run(PRUNED)
    draw(tmp_path / "data" / "pets", 0)
    if run_first:
        run(PETS)
    new = run(PRUNED)
    assert result(old.outcome) != result(new.outcome) == result(run(PRUNED, "anew").outcome)
    assert run(PRUNED) == new


def test_a_study_follows_any_of_its_runs(tmp_path):
    second, store = PETS.but(seed=1), Store(folder=tmp_path / "runs")
    run(soup := PETS.but(study=Study(name="soup", others=(second,))))
    assert not Checker(store).stale(soup)
    record = store.get(second)
    store.put(record.but(outcome=record.outcome.but(metrics={"validation": 1.0})))
    assert Checker(store).stale(soup)


def test_a_study_does_not_measure_damaged_weights(tmp_path, keys):
    record = run(PETS)
    (path,) = tmp_path.glob("runs/weights/*/adapter/*.safetensors")
    sound = path.read_bytes()
    path.write_bytes(sound[:-400] + bytes(400))
    run(PRUNED)
    assert (path.read_bytes(), keys, run(PETS)) == (sound, [PETS.key] * 2, record)


def test_a_fresh_run_keeps_what_the_user_put_beside_its_weights(tmp_path):
    run(PETS)
    store = Store(folder=tmp_path / "runs")
    Runner(store, Session(workers=0), fresh=True).run([PETS])
    assert not (store.folder / "replaced").exists()
    (store.adapter(PETS) / "notes.md").write_text("mine")
    Runner(store, Session(workers=0), fresh=True).run([PETS])
    assert [path.read_text() for path in store.folder.rglob("notes.md")] == ["mine"]
