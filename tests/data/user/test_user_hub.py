"""Hub data sets, against a stand-in for the hub."""

import subprocess
import sys
from types import SimpleNamespace

import datasets
import pytest
from PIL import Image

from adapterbook.data.user import inspect
from adapterbook.errors import InputError


@pytest.fixture
def hub(monkeypatch, tmp_path):
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}

    def part(name, labels):
        cells = {"text": [f"{name} words {i}" for i in range(len(labels))], "label": labels}
        return datasets.Dataset.from_dict(cells, features=datasets.Features(kinds))

    hub = SimpleNamespace(calls=[], info=SimpleNamespace(download_size=9, splits=None))

    def builder(name, config):
        hub.calls.append((name, config))
        if name != "owner/reviews":
            raise FileNotFoundError("no such data set")
        return hub

    labels = {"train": [0, 1] * 10, "validation": [0, 1], "test": [-1] * 3, "extra": [0]}
    parts = {name: part(name, values) for name, values in labels.items()}
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: parts)
    monkeypatch.chdir(tmp_path)
    return hub


def test_a_config_whose_test_labels_are_hidden(hub):
    summary = inspect("owner/reviews:short")
    assert hub.calls == [("owner/reviews", "short")]
    assert summary["labels"] == {"bad": 11, "good": 11}
    assert summary["splits"] == {"train": 16, "validation": 2, "test": 4}
    assert summary["left_out"]["no label"]["count"] == 3
    assert "'extra'" in summary["notes"][0]


def test_images_that_stay_in_the_cache_as_files(hub, monkeypatch, tmp_path):
    files = [str(tmp_path / f"{i}.png") for i in range(6)]
    for shade, file in enumerate(files):
        Image.new("L", (4, 4), shade).save(file)
    rows = datasets.Dataset.from_dict({"image": files, "label": ["a", "b"] * 3})
    parts = {"train": rows.cast_column("image", datasets.Image())}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: parts)
    summary = inspect("owner/reviews")
    assert (summary["task"], summary["labels"]) == ("image_classification", {"a": 3, "b": 3})


def test_a_huge_data_set_is_refused_before_it_is_fetched(hub, monkeypatch):
    hub.info.download_size = 10**12
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: pytest.fail("fetched"))
    with pytest.raises(InputError, match="past the limit"):
        inspect("owner/reviews")


def test_an_unknown_name_may_be_either(hub):
    with pytest.raises(InputError, match=r"no file or folder 'owner/x'.*hub \(no such data set"):
        inspect("owner/x")


@pytest.mark.parametrize("slip", ["data/photo", "dta/photos", "data/photos.csv", "./data/phots"])
def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path, slip):
    (tmp_path / "data" / "photos").mkdir(parents=True)
    with pytest.raises(InputError, match=r"no file or folder .* Did you mean data.photos\?"):
        inspect(slip)
    assert hub.calls == []


def test_inspecting_a_text_file_loads_nothing_heavy(write, reviews):
    code = (
        "import sys; from adapterbook.data.user import inspect; inspect(sys.argv[1]); "
        "assert not {'torch', 'datasets', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(reviews())], check=True)
