"""Diffusion models as ordinary runs, and the study that adds their adapters."""

import base64
import io
import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.linalg import sqrtm

import adapterbook as ab
from adapterbook.data import builtin
from adapterbook.data.cutting import identities
from adapterbook.data.loading import load
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.coto import Gates
from adapterbook.notebooks.coto import tiny_pipelines
from adapterbook.notebooks.coto.concepts import joint_prompt
from adapterbook.notebooks.coto.likeness import Viewer, frechet, perceptual
from adapterbook.notebooks.coto.painter import load_pipeline
from adapterbook.runs import cells
from adapterbook.runs.training import predict, saved, score, time_run, train
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import Exam, evaluate
from adapterbook.runs.training.learner import Problem
from training_specs import make, result, weights

generation = cells.of_name("generation").run().generation

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
TARGETS = {"ddpm": [*ATTENTION, "time_emb_proj"], "sdxl": ATTENTION}
STUDY = {"samples": 3, "steps": 2, "network": "tiny/dinov2"}


def spec_of(model="ddpm", method="lora", options=None, concept="object", size=None, **fields):
    targets = {} if method == "frozen" else {"r": 4, "target_modules": TARGETS[model]}
    data = {"name": f"generated/{concept}", "image_size": size}
    fields = {"batch_size": 2, **fields}
    return make(model, method, {**targets, **(options or {})}, data=data, **fields)


def painter_of(*arguments, **fields):
    return saved.learner_for(spec_of(*arguments, **fields), Problem(kind="image_generation"))


def trained(spec, folder):
    train(spec, folder)
    return Trained(spec, folder)


def pixels(found):
    files = (io.BytesIO(base64.b64decode(text)) for text in found["pictures"])
    return np.array([np.array(Image.open(file)) for file in files], dtype=float)


@pytest.mark.parametrize("model", TARGETS)
def test_training_beats_the_untrained_model_and_is_saved(model, tmp_path):
    frozen = train(spec_of(model, "frozen", split="test"), tmp_path / "frozen")
    outcome = train(spec_of(model, steps=12, split="test"), tmp_path)
    assert frozen.curves["loss"] == []
    assert outcome.metrics["test"] > frozen.metrics["test"] + 0.02
    assert score(tmp_path / "adapter") == outcome.metrics["test"]
    with pytest.raises(InputError, match="makes pictures"):
        predict(tmp_path / "adapter", {"text": ["a"]})


def test_a_killed_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    spec = spec_of("sdxl", "coto", {"adapter": "hira"}, checkpointing=True)
    whole, steps = train(spec, tmp_path / "whole"), []
    monkeypatch.setattr(saved, "INTERVAL", 0.0)
    with pytest.raises(SystemExit):
        train(spec, tmp_path / "cut", lambda done, total: done == 2 and sys.exit())
    resumed = train(spec, tmp_path / "cut", lambda done, total: steps.append(done))
    assert steps == [3, 4]
    assert result(resumed) == result(whole)
    assert whole.curves["adapterbook/p"][0] < whole.curves["adapterbook/p"][-1] == 1
    cut = weights(tmp_path / "cut")
    torch.testing.assert_close(cut, weights(tmp_path / "whole"), rtol=0, atol=0)
    assert all(tensor.any() for tensor in cut.values())


@pytest.mark.parametrize(("error", "decibels"), [(0.1, 20), (1, 0)])
def test_the_score_is_the_error_in_decibels(error, decibels, monkeypatch):
    painter = painter_of(size=32)

    def oracle(net, noisy, levels, batch):
        signal = painter.pipeline.signal[levels].view(-1, 1, 1, 1)
        return (1 - error) * (noisy - signal.sqrt() * batch["clean"]) / (1 - signal).sqrt()

    monkeypatch.setattr(painter.pipeline, "denoise", oracle)
    exam = Exam.of(painter, *load("generated/object"), "validation")
    assert evaluate(painter, [exam])[1] == pytest.approx(decibels, abs=0.3)


def test_the_sampler_follows_a_perfect_model_to_its_picture(monkeypatch):
    painter = painter_of()
    picture = painter.pictures(load("generated/object")[0].train)[:1]

    def oracle(net, noisy, level, batch):
        signal = painter.pipeline.signal[level]
        return (noisy - signal.sqrt() * picture) / (1 - signal).sqrt()

    monkeypatch.setattr(painter.pipeline, "denoise", oracle)
    torch.testing.assert_close(painter.paint("", 1, 4, seed=0), picture, atol=1e-3, rtol=0)


def test_training_conditions_sdxl_as_its_own_sampler_does():
    painter, calls = painter_of("sdxl", size=24), []
    (task,) = load("generated/object")
    painter.core.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    painter.paint(task.train["text"][0], 1, 1, seed=0)
    painter.loss(painter.net, painter.collate(painter.encode(task.train).rows[:1]))
    ((noise, _), theirs), ((noisy, _, tokens), ours) = calls
    assert noisy.shape[1:] == noise.shape[1:]
    torch.testing.assert_close(tokens, theirs["encoder_hidden_states"][1:])  # after the empty one
    guided = {name: value[1:] for name, value in theirs["added_cond_kwargs"].items()}
    torch.testing.assert_close(ours["added_cond_kwargs"], guided)


def test_gates_group_by_block():
    groups = Gates(painter_of("sdxl").model, ab.CoTo()).groups
    assert len(groups) == 8
    assert all("transformer_blocks" in name and len(group) == 8 for name, group in groups.items())
    groups = Gates(painter_of("ddpm").model, ab.CoTo()).groups
    assert len(groups) >= 7
    for block, names in groups.items():
        assert all(name.startswith(f"{block}.") for name in names)
        assert {name.replace("to_q", "to_v") for name in names} <= set(names)


@pytest.mark.parametrize(("model", "method"), [("ddpm", "hira"), ("sdxl", "lora")])
def test_the_study_samples_the_sum_of_the_updates(model, method, tmp_path):
    runs = [
        trained(spec_of(model, method, concept=concept, lr=0.2, steps=2), tmp_path / concept)
        for concept in ("object", "style")
    ]
    found = generation(*runs, **STUDY)
    assert found["prompt"] == "a photo of sks disc in szn style"
    assert found["real"] == [4, 4]  # a tuning run has no test picture

    by_hand = painter_of(model, "frozen")
    for run in runs:
        for name, layer in adapted_modules(saved.reopen(run.adapter).model).items():
            scale = layer.base_layer.weight if method == "hira" else 1
            update = scale * layer.get_delta_weight("default")
            by_hand.core.get_submodule(name).weight.data += update
    wanted = (by_hand.paint(found["prompt"], 3, 2, seed=0).permute(0, 2, 3, 1) + 1) * 127.5
    assert np.abs(pixels(found) - wanted.numpy()).max() < 0.6
    assert np.abs(pixels(found) - pixels(generation(runs[0], **STUDY))).max() > 2


def test_noise_depends_on_the_seed_and_not_on_the_method_or_the_count():
    first = painter_of("ddpm", "lora").paint("", 2, 2, seed=1)
    other = painter_of("ddpm", "hira")
    torch.testing.assert_close(other.paint("", 20, 2, seed=1)[:2], first, atol=1e-3, rtol=0)
    assert not torch.allclose(other.paint("", 2, 2, seed=2), first, atol=0.1)


@pytest.mark.parametrize("model", TARGETS)
def test_bf16_trains_and_samples(model, tmp_path):
    run = trained(spec_of(model, "hira", precision="bf16", steps=2), tmp_path)
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {torch.float32}
    assert min(generation(run, run, **{**STUDY, "samples": 2})["frechet"]) > 0


def test_a_step_can_be_timed():
    assert 0 < time_run(spec_of(), saved.tasks_of(spec_of())[0]).train < 10


def test_frechet_is_the_usual_formula():
    random = np.random.RandomState(0)
    x, y = random.normal(size=(30, 4)), 1 + random.normal(size=(20, 4)) @ random.rand(4, 4)
    a, b = np.cov(x.T), np.cov(y.T)
    wanted = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert frechet(torch.tensor(x), torch.tensor(y)) == pytest.approx(wanted)
    few = torch.tensor(random.normal(size=(3, 50)))
    assert frechet(few, few + 2) == pytest.approx(50 * 4)


def test_perceptual_is_the_mean_over_pairs():
    viewer = Viewer("tiny/dinov2", None, torch.device("cpu"))
    pictures = 2 * torch.rand(12, 3, 8, 8, generator=torch.Generator().manual_seed(0)) - 1
    each = [viewer.features(picture[None]).patches for picture in pictures]
    pairs = [(a - b).square().sum(2).mean(1).sum() for a in each[:10] for b in each[10:]]
    sets = (viewer.features(some).patches for some in pictures.split(10))
    assert perceptual(*sets) == pytest.approx(np.mean(pairs), rel=1e-4)


def save_tiny(model, folder, **how):
    pipeline = tiny_pipelines.pipeline(f"tiny/{model.removeprefix('flat ')}", torch.float32)
    if model == "sdxl":
        pipeline.parts.save_pretrained(folder, **how)
    else:
        pipeline.unet.save_pretrained(folder if "flat" in model else folder / "unet", **how)
        pipeline.scheduler.save_pretrained(folder if "flat" in model else folder / "scheduler")
        (folder / "model_index.json").write_text(json.dumps({"_class_name": "DDPMPipeline"}))
    return pipeline


@pytest.mark.parametrize("model", ["ddpm", "flat ddpm", "sdxl"])
def test_a_folder_loads_and_no_part_of_it_through_pickle(model, tmp_path):
    original = save_tiny(model, tmp_path)
    loaded, revision = load_pipeline(str(tmp_path), torch.float32)
    assert type(loaded) is type(original)
    assert revision.startswith("sha256:")
    torch.testing.assert_close(loaded.unet.state_dict(), original.unet.state_dict())
    for path in list(tmp_path.rglob("*.safetensors")):
        pickled = path.with_name(
            "pytorch_model.bin" if path.stem == "model" else f"{path.stem}.bin"
        )
        torch.save(load_file(path), pickled)
        aside = path.rename(tmp_path / "aside")
        with pytest.raises(InputError, match="Pickled weights"):
            load_pipeline(str(tmp_path), torch.float32)
        aside.rename(path)


def test_a_missing_diffusers_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r"adapterbook\[diffusion\]"):
        painter_of()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_of(method="lift"), "not lift"),
        (spec_of(augment=True), "takes no augment"),
        (spec_of(probes=["spectrum"]), "takes no probes"),
        (spec_of("sdxl", size=18), "multiple of 4"),
        (spec_of().but(model="tiny/vit"), "tiny/ddpm"),
    ],
)
def test_a_bad_spec_is_refused(spec, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(spec, tmp_path)


def test_the_study_refuses_bad_input(tmp_path):
    with pytest.raises(InputError, match="at least 2"):
        generation(Trained(spec_of(), tmp_path), samples=1)
    with pytest.raises(InputError, match="runs of a diffusion model"):
        generation(Trained(make(), tmp_path))


def test_a_folder_of_pictures_is_a_concept(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(tmp_path))
    with pytest.raises(InputError, match="objects/mug/IMAGE"):
        load("objects/mug")
    (folder := tmp_path / "objects" / "mug").mkdir(parents=True)
    for index, shade in enumerate([0, 0, 1, 2]):
        with pytest.raises(InputError, match="objects/mug"):
            load("objects/mug")
        Image.new("RGB", (4, 4), (shade, 0, 0)).save(folder / f"{index}.png")
    (task,), (tuning,) = load("objects/mug", test=True), load("objects/mug")
    splits = [identities(rows) for rows in (task.train, task.validation, task.test)]
    assert len({key for split in splits for key in split}) == sum(map(len, splits)) == 3
    assert (identities(tuning.train), tuning.test) == (splits[0], None)
    assert joint_prompt([task.train["text"][0]]) == "a photo of sks mug"


def test_named_concepts_come_from_their_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(tmp_path))
    rows = builtin.images()
    for name, part in {"dtd10": rows, "dreambooth/dog6": rows.select(range(5))}.items():
        (tmp_path / name).mkdir(parents=True)
        part.to_parquet(tmp_path / name / "train.parquet")
    with pytest.raises(InputError, match="Use dreambooth_original/dog6"):
        load("dreambooth/dog6")
    (dog,), (style,) = load("dreambooth/dog6", whole=True), load("dtd10/braided", whole=True)
    assert list(dog.train["text"]) == ["a photo of sks dog"] * 3
    assert len(style.train) == 6
    assert set(identities(style.train.remove_columns("text"))) < set(identities(rows)[2::10])
    with pytest.raises(InputError, match="Did you mean 'dtd10/braided'"):
        load("dtd10/braded")
