"""Each fast path against the slow, obvious one."""

from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset, Features
from datasets import Image as ImageColumn
from PIL import Image

import adapterbook as ab
from adapterbook.data.task import Task, save_tasks
from adapterbook.errors import InputError
from adapterbook.runs.training import encoding, saved, train
from adapterbook.runs.training.evaluation import merged
from adapterbook.runs.training.learner import Problem
from adapterbook.runs.training.loop import plan
from adapterbook.runs.training.models import fit_positions, load_base
from adapterbook.runs.training.saved import learner_for
from training_specs import make, weights


def opened(spec):
    """A learner whose adapter is away from zero, and its training examples."""
    tasks = saved.tasks_of(spec)
    learner = learner_for(spec, Problem.of(tasks))
    for weight in learner.trainable():
        weight.data.add_(0.1 * torch.randn_like(weight))
    return learner, learner.encode(tasks[0].train.select(range(0, 80, 7)))


@pytest.mark.parametrize(("model", "method"), [("gpt2", "lora"), ("llama", "pfd")])
def test_the_answer_loss_is_the_models_own(model, method):
    learner, examples = opened(make(model, method, {"top_k": None} if method == "pfd" else {}))
    batch = learner.collate(examples.rows)
    if method == "pfd":  # two blocks with different means, so that the route matters
        ab.fit_means(learner.model, [learner.collate(examples.rows[:3])])
        learner.next_task()
        ab.fit_means(learner.model, [learner.collate(examples.rows[-3:])])
        learner.model.eval()
    ours, own = learner.loss(learner.net, batch), learner.model(**batch).loss
    torch.testing.assert_close(ours, own)
    gradients = [torch.autograd.grad(loss, learner.trainable()) for loss in (ours, own)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("model", ["llama", "roberta", "t5"])
def test_accumulation_is_a_large_batch(model, tmp_path):
    data = {} if model == "roberta" else {"name": unequal_answers(tmp_path)}
    for accumulate in (1, 3, 8):
        fields = {"optimizer": "sgd", "lr": 0.1, "accumulate": accumulate, "steps": 2}
        spec = make(model, data={**data, "folder": str(tmp_path)}, **fields)
        train(spec, tmp_path / str(accumulate))
        torch.testing.assert_close(weights(tmp_path / str(accumulate)), weights(tmp_path / "1"))


def unequal_answers(folder):
    texts = {"text": ["a" * (9 - n) for n in range(8)], "answer": ["b" * n for n in range(8)]}
    rows = Dataset.from_dict(texts)
    return save_tasks([Task("t", "generation", "rouge_l", rows, rows, None)], folder)


@pytest.mark.parametrize(
    ("model", "method"), [("vit", "coto"), ("llama", "pfd"), ("t5", "lift"), ("roberta", "full")]
)
def test_checkpointing_changes_nothing_and_bf16_little(model, method, tmp_path):
    fields = {"optimizer": "sgd", "steps": 3}
    plain = train(make(model, method, **fields), tmp_path / "plain")
    train(make(model, method, checkpointing=True, **fields), tmp_path / "lean")
    torch.testing.assert_close(weights(tmp_path / "lean"), weights(tmp_path / "plain"))
    half = train(make(model, method, checkpointing=True, precision="bf16", **fields), tmp_path)
    assert half.curves["loss"] != plain.curves["loss"]
    assert half.curves["loss"] == pytest.approx(plain.curves["loss"], rel=0.05)
    assert torch.bfloat16 not in {value.dtype for value in weights(tmp_path).values()}
    assert saved.score(tmp_path / "adapter") == half.metrics["validation"]


@pytest.mark.parametrize("model", ["llama", "gpt2", "t5", "roberta"])
def test_batched_merged_answers_are_those_of_each_row_alone(model):
    learner, examples = opened(make(model, "dora", {"target_modules": ["attention", "mlp"]}))
    before = {name: value.clone() for name, value in learner.model.state_dict().items()}
    alone = [learner.predict(encoding.Examples([row]))[0] for row in examples.rows]
    with merged(learner.model):
        assert learner.predict(examples) == alone
    torch.testing.assert_close(learner.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["dinov2", "roberta", "llama"])
def test_stored_features_train_the_same_head(model, tmp_path, monkeypatch):
    data = {"tasks": 2, **({} if model == "dinov2" else {"name": "generated/texts"})}
    # Stored features have no length, so the batches match only if lengths are ignored.
    monkeypatch.setattr(encoding.Examples, "lengths", lambda self: np.zeros(len(self.rows)))
    spec = make(model, "frozen", data=data, optimizer="sgd")
    learner = learner_for(spec, Problem.of(saved.tasks_of(spec)))
    assert learner.net is not learner.model
    train(spec, tmp_path / "fast")
    monkeypatch.setattr(type(learner), "_head_suffices", lambda self: False)
    train(spec, tmp_path / "slow")
    torch.testing.assert_close(weights(tmp_path / "fast"), weights(tmp_path / "slow"))


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_positions_resized_once_equal_those_resized_at_each_call(name):
    model = load_base(f"tiny/{name}", "image_classification", ("a", "b")).model
    model.base_model.embeddings.position_embeddings.data.normal_()
    pixels = torch.randn(2, 3, 32, 32)
    expected = model(pixels, **({"interpolate_pos_encoding": True} if name == "vit" else {})).logits
    fit_positions(model, 32)
    assert model.base_model.embeddings.position_embeddings.shape[1] == 17
    assert torch.equal(model(pixels).logits, expected)


def test_batches_cover_each_epoch_and_need_little_padding():
    lengths = np.random.RandomState(0).randint(10, 100, 800)
    steps = plan(lengths, 200, 8, (0, 0))
    assert sorted(steps[:100].flat) == sorted(steps[100:].flat) == list(range(800))
    assert lengths[steps].max(axis=1).mean() < 1.05 * lengths.mean()
    assert abs(np.corrcoef(lengths[steps[:50]].mean(axis=1), range(50))[0, 1]) < 0.5
    assert set(plan(lengths[:3], 2, 8, (0, 0)).flat) == {0, 1, 2}


def test_instruction_input_and_answer_are_cut_separately_and_counted():
    limits = {"max_instruction_length": 2, "max_length": 4, "max_answer_length": 3}
    encoder = opened(make("llama", data=limits))[0].encoder
    columns = {"instruction": ["ABCD", ""], "text": ["abc", "</s>ef"], "answer": ["12", "123"]}
    examples = encoder.encode(Dataset.from_dict(columns))
    text = [[encoder.tokenizer.decode(ids) for ids in row.values()] for row in examples.rows]
    assert text == [["<s>AB\nabc\nOutput:", " 12</s>"], ["<s></s>\nOutput:", " 12"]]
    assert encoder.tokenizer.eos_token_id not in examples.rows[1]["input_ids"]
    assert examples.truncated == Counter(instruction=1, input=1, answer=1)


def test_a_run_reports_its_cuts(tmp_path):
    outcome = train(make("roberta", data={"max_length": 6}), tmp_path)
    assert outcome.data["truncated"] == {"input": sum(outcome.data["rows"].values())}


def test_images_of_every_mode_become_the_same_pixels(tmp_path):
    pictures = [Image.new("L", (9, 5), 255), Image.new("RGBA", (3, 3)), Image.new("1", (4, 4), 1)]
    pictures.append(Image.new("I;16", (4, 4), 100 << 8))
    columns = Features({"image": ImageColumn()})
    encoder = encoding.Images({"image_mean": [0, 0.5, 1], "image_std": [1, 1, 1]}, None, 4)
    rows = encoder.encode(Dataset.from_dict({"image": pictures}, columns)).rows
    assert [np.unique(row["pixels"]).tolist() for row in rows] == [[255], [255], [255], [100]]
    assert encoder.collate(rows)["pixel_values"][0, :, 0, 0].tolist() == [1, 0.5, 0]
    (tmp_path / "bad.png").write_text("no picture")
    with pytest.raises(InputError, match=r"bad\.png"):
        encoder.encode(Dataset.from_dict({"image": [str(tmp_path / "bad.png")]}, columns))


def test_no_training_is_no_forgetting(tmp_path):
    scores = train(make("t5", steps=0, data={"tasks": 3}), tmp_path).curves["scores"]
    assert [len(row) for row in scores] == [1, 2, 3]
    assert all(row == scores[-1][: len(row)] for row in scores)
