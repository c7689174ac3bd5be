"""Every `paper` recipe trains, on a tiny model of its class and files in its data's layout."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import ViTConfig, ViTImageProcessor, ViTModel

from adapterbook.data.sources import SOURCES, SUITES
from adapterbook.runs import Data, Lab
from adapterbook.runs.settings import load_settings, settings_file
from adapterbook.runs.training import train
from toy_book import CHECKOUT

SUMS = {"name": "generated/sums/0+generated/sums/1", "max_answer_length": 2}
#: For each chapter, a model, and what replaces the sizes that a tiny one cannot have.
STAND_INS = {
    "lift": ("tiny/llama", {"max_answer_length": 3}),
    "adamss/mathematics": ("tiny/llama", {"max_answer_length": 3}),
    "adamss/glue": ("tiny/roberta", {"name": "generated/pairs"}),
    "pfd": ("tiny/t5", SUMS),
    "pfd/decoder": ("tiny/llama", SUMS),
    "adamss": ("tiny/vit", {"name": "generated/images"}),
}
RECIPES = [
    (chapter, label)
    for chapter in STAND_INS
    for label in load_settings(settings_file(CHECKOUT, chapter), "paper").methods
]
_IN_TURN = load_settings(settings_file(CHECKOUT, "sd_lora"), "paper")
SEQUENCES = sorted(set(_IN_TURN.methods).union(*_IN_TURN.extra["families"].values()))


@pytest.fixture(scope="module")
def word_problems(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for suite in (SUITES["suites/math_10k"], SUITES["suites/metamath"]):
        for name, split in [
            *((each, "train") for each in suite.train),
            *((each, "test") for each in suite.tests),
        ]:
            columns, count = SOURCES[name].columns, 20 if split == "train" else 1
            rows = {columns["answer"]: ["The answer is: 2"] * count}
            rows.setdefault(columns["references"], ["C" if "aqua" in name else "2"] * count)
            rows[columns["text"]] = [f"{split} {n}" for n in range(count)]
            Dataset.from_dict(rows).to_parquet(root / name / f"{split}.parquet")
    return root


@pytest.mark.parametrize(("chapter", "label"), RECIPES)
def test_a_recipe_trains(chapter, label, word_problems, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(word_problems))
    model, data = STAND_INS[chapter]
    lab = Lab(chapter, scale="paper", model=model, steps=2, device="cpu", results_dir=tmp_path)
    batch = {"batch_size": max(4, lab.settings.training.accumulate)}
    spec = lab.spec(label, data={"max_eval": 2, **data}, training=batch, split="test")
    if spec.method.name == "pissa":  # an SVD has no more terms than the layer is wide
        spec = spec.with_options(r=min(8, spec.method.options["r"]))
    outcome = train(spec, tmp_path)
    steps = spec.training.steps * len(outcome.data["task_order"])
    assert (outcome.status, len(outcome.curves["loss"])) == ("finished", steps)
    assert (outcome.sizes["trainable"] > 0) == (label != "frozen")
    if spec.data.name in SUITES:
        assert len(outcome.probes["sets"]) == len(SUITES[spec.data.name].tests)
        assert outcome.metrics["answer_loss"] > 0


@pytest.mark.parametrize(
    ("name", "chapter"), [("Images", "adamss"), ("QNLI", "adamss/glue"), ("Arithmetic", "lift")]
)
def test_a_task_of_the_arena_trains(name, chapter, word_problems, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(word_problems))
    model, data = STAND_INS[chapter]
    lab = Lab("together/arena", scale="paper", model=model, device="cpu", results_dir=tmp_path)
    task = {} if name == "Images" else lab.extra["tasks"][name]
    training = task.get("training", {}) | {"steps": 2, "batch_size": 4}
    spec = lab.spec("adamss", options={"r": 1}, training=training)
    own = Data(**task["data"]) if task else spec.data
    spec = spec.but(data=own.but(max_eval=2, **data))
    for split, result in {"validation": "validation_loss", "test": "test"}.items():
        outcome = train(spec.but(split=split), tmp_path / split)
        assert (outcome.status, len(outcome.curves["loss"])) == ("finished", 2)
        assert result in outcome.metrics


@pytest.fixture(scope="module")
def class_folders(tmp_path_factory):
    """ImageNet-R's layout, and a ViT that is just deep and wide enough for the paper's prompts."""
    root, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in (("train", 12), ("test", 1)):
        for name in "abcd":
            (folder := root / "imagenet_r" / split / name).mkdir(parents=True)
            for at, pixels in enumerate(random.integers(256, size=(count, 16, 16, 3), dtype="u1")):
                Image.fromarray(pixels).save(folder / f"{at}.png")
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "num_hidden_layers": 5, "num_attention_heads": 2}
    config = ViTConfig(**shape, intermediate_size=16, image_size=16, patch_size=8)
    ViTModel(config).save_pretrained(root / "vit")
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(root / "vit")
    return root


@pytest.mark.parametrize("label", SEQUENCES)
def test_a_recipe_learns_classes_in_turn(label, class_folders, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(class_folders))
    model = str(class_folders / "vit")
    lab = Lab("sd_lora", scale="paper", model=model, steps=2, device="cpu", results_dir=tmp_path)
    spec = lab.spec(label, data={"tasks": 2}, training={"batch_size": 4}, split="test")
    if label == "ranpac":  # a ridge over the paper's 10,000 features takes half a minute
        spec = spec.with_options(hidden=100)
    outcome = train(spec, tmp_path)
    assert outcome.status == "finished"
    assert [len(row) for row in outcome.curves["scores"]] == [1, 2]


def test_lift_and_adamss_share_their_baselines_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    labs = [Lab(chapter, results_dir=tmp_path) for chapter in ("lift", "adamss/mathematics")]
    for label in ("frozen", "full", "lora", "pissa"):
        grids = {(lab.settings.methods[label].rates or lab.settings.rates) for lab in labs}
        assert len({lab.spec(label).key for lab in labs}) == len(grids) == 1
