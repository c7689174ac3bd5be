"""The few-shot recipes: a fixed head, CLIP's prompts, augmentation, and CoTo's rivals."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from adapterbook.baselines.regularisers import ProgressiveDropout, StochasticDepth
from adapterbook.errors import InputError
from adapterbook.methods.base import Step
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.targets import block_of, find_targets
from adapterbook.notebooks.coto.prompted import PromptedClip
from adapterbook.runs.training import models, score, train
from adapterbook.runs.training.encoding import crop_and_flip
from training_specs import make, weights

QKV = ["query", "key", "value"]
IMAGES = {"name": "generated/images"}


def test_a_fixed_head_is_the_class_means_and_never_moves(tmp_path):
    means = train(make("dinov2", "class_means"), tmp_path / "means")
    frozen = train(make("dinov2", "frozen", head="fixed"), tmp_path / "frozen")
    assert frozen.metrics == means.metrics
    train(make("dinov2", head="fixed", seed=3), tmp_path / "lora")
    heads = [
        {name: value for name, value in weights(tmp_path / run).items() if "classifier" in name}
        for run in ("frozen", "lora")
    ]
    assert heads[0]
    torch.testing.assert_close(*heads)


def test_clip_scores_cosines_to_its_prompts():
    base = models.load_base("tiny/clip", "image_classification", ("a_b", "c"), prompt="x {}")
    pixels, clip = torch.randn(3, 3, 16, 16), base.model
    tokens = models.tiny_tokenizer("tiny/clip")(["x a b", "x c"], padding=True, return_tensors="pt")
    texts = clip.get_text_features(tokens["input_ids"], tokens["attention_mask"]).pooler_output
    images = clip.get_image_features(pixels).pooler_output
    cosines = torch.cosine_similarity(images[:, None], texts[None], dim=-1)
    torch.testing.assert_close(clip(pixels).logits, 100 * cosines, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_clip_trains_both_towers_from_a_folder(tmp_path, precision):
    folder = tmp_path / "clip"
    transformers.CLIPModel(models.tiny_config("tiny/clip")).save_pretrained(folder)
    models.tiny_tokenizer("tiny/clip").save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"crop_size": 16}')
    recipe = {"head": "prompts", "prompt": "{}", "augment": True, "precision": precision}
    spec = make("clip", "coto", {"target_modules": QKV}, data=IMAGES, steps=8, **recipe)
    outcome = train(spec.but(model=str(folder)), tmp_path)
    moved = [name for name, value in weights(tmp_path).items() if "_B" in name and value.any()]
    assert [sum(tower in name for name in moved) for tower in ("text_", "vision_")] == [9, 9]
    assert outcome.sizes["head"] == 0
    assert score(tmp_path / "adapter") == outcome.metrics["validation"]


def test_the_papers_clip_has_72_modules_in_24_blocks():
    with torch.device("meta"):
        clip = PromptedClip(transformers.CLIPConfig(vision_config={"patch_size": 16}))
        model = get_peft_model(clip, LoraConfig(r=2, target_modules=find_targets(clip, QKV)))
    names = list(adapted_modules(model))
    assert (len(names), len(set(map(block_of, names)))) == (72, 24)
    assert model.get_nb_trainable_parameters()[0] == 36 * 2 * (2 * 512 + 2 * 768)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (make("vit", head="prompts"), "needs CLIP"),
        (make("vit", head="fixed", data={"tasks": 2}), "sequences"),
        (make("llama", head="fixed"), "need classes"),
        (make("roberta", augment=True), "crops images"),
    ],
)
def test_a_recipe_that_does_not_suit_is_refused(tmp_path, spec, words):
    with pytest.raises(InputError, match=words):
        train(spec, tmp_path)


def test_crops_are_rectangles_inside_the_image_and_half_are_mirrored():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 32).expand(32, 32)
    crops = crop_and_flip(torch.stack([ramp, ramp.T]).expand(400, 2, 32, 32))
    widths = crops[:, 0, 0, -1] - crops[:, 0, 0, 0]
    heights = crops[:, 1, -1, 0] - crops[:, 1, 0, 0]
    areas = widths.abs() * heights
    assert 0.4 < (widths < 0).float().mean() < 0.6
    assert 0.07 < areas.min() < 0.12 < 0.9 < areas.max() < 1.02
    assert (crops[:, 0, 0].diff()[:, 3:-3] != 0).all()  # no crop runs off the edge


def lora_clip():
    clip = models.load_base("tiny/clip", "image_classification", ("a", "b"), prompt="{}").model
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(clip, config).train()


def test_progressive_dropout_falls_to_its_last_rate():
    model = lora_clip()
    driver = ProgressiveDropout(last_rate=0.25).on(model, seed=0)
    for step, rate in {0: 0.9, 150: 0.575, 300: 0.25, 399: 0.25}.items():
        driver.begin_step(Step(None, step, 400))
        rates = [layer.lora_dropout["default"].p for layer in adapted_modules(model).values()]
        assert rates == pytest.approx([rate] * 12)


def test_stochastic_depth_skips_deep_blocks_most_and_then_scales_them():
    model, x = lora_clip(), torch.randn(1, 32)
    driver = StochasticDepth().on(model, seed=0)
    layers, chances = list(adapted_modules(model).values()), [5 / 6, 4 / 6, 3 / 6] * 2
    on = []
    for step in range(400):
        driver.begin_step(Step(None, step, 400))
        on.append([not torch.equal(layer(x), layer.base_layer(x)) for layer in layers])
    on = torch.tensor(on).float()
    assert torch.equal(on[:, ::2], on[:, 1::2])
    assert on[:, ::2].mean(dim=0).tolist() == pytest.approx(chances, abs=0.07)
    before = [layer.get_delta_weight("default") for layer in layers[::2]]
    driver.begin_step(Step(None, 400, 400))
    assert not any(torch.equal(layer(x), layer.base_layer(x)) for layer in layers)
    driver.end_task([])
    for layer, update, chance in zip(layers[::2], before, chances, strict=True):
        torch.testing.assert_close(layer.get_delta_weight("default"), chance * update)


@pytest.mark.parametrize(
    ("name", "idle"),
    [("progressive_dropout", {"first_rate": 0}), ("stochastic_depth", {"deepest": 0})],
)
def test_a_rival_acts_in_a_run_and_is_lora_when_idle(tmp_path, name, idle):
    lora, off, on = (
        train(make("vit", *method, steps=6), tmp_path / str(index)).curves["loss"]
        for index, method in enumerate([("lora",), (name, idle), (name,)])
    )
    assert lora == off != on
