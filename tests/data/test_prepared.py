import json
import shutil

import pytest
from datasets import Dataset, Image
from PIL import Image as Picture

from adapterbook.data.task import Task, load_tasks, save_tasks
from adapterbook.errors import InputError


def texts(word="a"):
    rows = Dataset.from_dict({"text": [f"{word}{i}" for i in range(6)], "label": [0, 1] * 3})
    splits = [rows.select(picked) for picked in ([3, 0], [1, 2], [4, 5])]
    return [Task("t", "text_classification", "accuracy", *splits, labels=("NA", "007"))]


def test_round_trip_and_a_name_that_follows_the_content(tmp_path):
    name = save_tasks(texts(), tmp_path / "a")
    assert name == save_tasks(texts(), tmp_path / "b") != save_tasks(texts("b"), tmp_path)
    (task,) = load_tasks(name, tmp_path / "b", test=True)
    assert task.labels == ("NA", "007")
    assert task.train.to_dict() == {"text": ["a3", "a0"], "label": [1, 0]}
    assert list(task.test["text"]) == ["a4", "a5"]


def test_images_travel_with_the_folder(tmp_path):
    Picture.new("RGB", (3, 2), "red").save(tmp_path / "x.png")
    rows = Dataset.from_dict({"image": [str(tmp_path / "x.png")], "label": [0]})
    rows = rows.cast_column("image", Image())
    task = Task("t", "image_classification", "accuracy", rows, rows, rows, ("x",))
    name = save_tasks([task], tmp_path / "out")
    (tmp_path / "x.png").unlink()
    (task,) = load_tasks(name, tmp_path / "out", test=True)
    assert task.train[0]["image"].getpixel((0, 0)) == (255, 0, 0)


def test_tuning_does_not_open_the_test_file(tmp_path):
    name = save_tasks(texts(), tmp_path)
    (tmp_path / "0-test.parquet").write_bytes(b"PAR1")
    assert load_tasks(name, tmp_path, test=False)[0].test is None
    with pytest.raises(InputError, match=r"0-test\.parquet is missing or damaged"):
        load_tasks(name, tmp_path, test=True)


def test_other_changed_and_newer_data_are_named(tmp_path):
    name = save_tasks(texts(), tmp_path)
    with pytest.raises(InputError, match="other data"):
        load_tasks("prepared/0", tmp_path, test=False)
    shutil.copy(tmp_path / "0-test.parquet", tmp_path / "0-train.parquet")
    with pytest.raises(InputError, match="has changed"):
        load_tasks(name, tmp_path, test=False)
    (tmp_path / "task.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2"):
        load_tasks(name, tmp_path, test=False)
