"""What PFD routes by: the prompt, and nothing else, on every way through a model."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.pfd.tasks import routing
from tiny import assert_same

GENERATORS = ["t5", "llama", "gpt2"]
PROMPTS = [torch.tensor([3, 4, 5, 3, 4, 4, 5]), torch.tensor([9]), torch.tensor([6, 8, 7])]


def pfd(kind, **options):
    return tiny.adapted("pfd", kind, tasks=3, **options)


def padded(prompts, side, extra=0):
    width = max(map(len, prompts)) + extra
    gaps = [(width - len(p), 0) if side == "left" else (0, width - len(p)) for p in prompts]
    ids = torch.stack([F.pad(p, gap) for p, gap in zip(prompts, gaps, strict=True)])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, **inputs):
    return model.generate(**inputs, min_new_tokens=4, max_new_tokens=4, do_sample=False)[:, -4:]


@pytest.mark.parametrize("kind", ["roberta", *GENERATORS])
@pytest.mark.parametrize("side", ["left", "right"])
def test_routes_ignore_padding_and_batch_mates(kind, side):
    model = pfd(kind)

    def routes(inputs):
        if kind in ("llama", "gpt2"):
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        with routing(model) as calls:
            (model.get_encoder() if kind == "t5" else model)(**inputs)
        return torch.stack(list(calls[0].values()), dim=1)

    alone = torch.cat([routes(padded([prompt], side)) for prompt in PROMPTS])
    assert_close(routes(padded(PROMPTS, side, extra=2)), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("training", [True, False])
def test_the_answer_never_reaches_the_routes(kind, training):
    model, inputs = pfd(kind).train(training), tiny.batch(kind)
    other = {**inputs, "labels": torch.where(inputs["labels"] < 0, -100, 11)}
    if kind != "t5":
        other["input_ids"] = torch.where(inputs["labels"] < 0, inputs["input_ids"], 11)
    marked = {**other, "labels": None, "prompt_mask": (torch.arange(9) < 5).expand(4, 9)}
    with routing(model) as calls:
        for variant in [inputs, other] + [marked] * (kind != "t5"):
            model(**variant)
    for call in calls[1:]:
        assert_same(call, calls[0])


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", [True, False])
def test_a_mixed_batch_decodes_as_each_prompt_alone(kind, typed, beams, cache):
    model = pfd(kind, task_type=tiny.TASK_TYPES[kind] if typed else None)
    alone = torch.cat([generate(model, input_ids=p[None], num_beams=beams) for p in PROMPTS])
    inputs = padded(PROMPTS, "right" if kind == "t5" else "left")
    assert_same(generate(model, **inputs, num_beams=beams, use_cache=cache), alone)


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("features", ["adapted", "base"])
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("prompt", PROMPTS[:2])
def test_decoding_equals_teacher_forcing(kind, features, cache, prompt):
    model = pfd(kind, features=features)
    wanted = {"output_logits": True, "return_dict_in_generate": True, "use_cache": cache}
    output = model.generate(input_ids=prompt[None], min_new_tokens=4, max_new_tokens=4, **wanted)
    if kind == "t5":
        forced = model(input_ids=prompt[None], decoder_input_ids=output.sequences[:, :-1])
    else:
        forced = model(output.sequences[:, :-1], prompt_mask=torch.ones(1, len(prompt)))
    assert_close(torch.stack(output.logits, 1), forced.logits[:, -4:], atol=1e-4, rtol=1e-4)


def test_a_cache_carries_its_routes_through_a_loop_of_ones_own():
    model, ids = pfd("llama"), torch.tensor([[3, 4, 5, 9, 10]])
    cache = model(ids[:, :3], use_cache=True).cache
    model(PROMPTS[2][None])
    forced = model(ids, prompt_mask=torch.tensor([[1, 1, 1, 0, 0]])).logits
    for t in (3, 4):
        step = model(ids[:, t : t + 1], cache=cache).logits
        assert_close(step[:, 0], forced[:, t], atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="not made by this PFD model"):
        model(ids[:, 3:], cache=tiny.base("llama")(ids[:, :3]).cache)


def test_an_encoder_output_carries_its_routes():
    model, inputs = pfd("t5"), padded(PROMPTS, "right")
    encoded = model.get_encoder()(**inputs)
    expected = generate(model, **inputs, num_beams=2)
    mask = inputs["attention_mask"]
    assert_same(
        generate(model, encoder_outputs=encoded, attention_mask=mask, num_beams=2), expected
    )


def test_padding_that_generate_infers_is_left_out():
    model, inputs = pfd("llama"), padded(PROMPTS, "left")
    assert_same(generate(model, input_ids=inputs["input_ids"]), generate(model, **inputs))


def test_training_with_no_known_prompt_is_refused():
    model, inputs = pfd("llama").train(), tiny.batch("llama")
    with pytest.raises(InputError, match="where the prompt ends"):
        model(input_ids=inputs["input_ids"])
    with pytest.raises(InputError, match="empty prompt"):
        model(input_ids=inputs["input_ids"], labels=inputs["input_ids"])
    with model.disable_adapter():
        plain = model(input_ids=inputs["input_ids"], prompt_mask=inputs["attention_mask"]).logits
    assert_same(plain, tiny.base("llama")(inputs["input_ids"]).logits)


def test_only_what_precedes_the_first_answer_is_prompt():
    model, ids = pfd("llama"), torch.arange(3, 10)[None]
    with routing(model) as calls:
        model(ids, labels=ids.masked_fill((ids < 5) | (ids == 8), -100))
        model(ids[:, :2])
    assert_close(*calls)


def test_guessed_tokens_are_not_prompt():
    model, ids = pfd("gpt2"), torch.tensor([[3, 9, 10, 11, 3, 9]])
    with routing(model) as calls:
        for options in ({}, {"prompt_lookup_num_tokens": 3}):
            model.generate(ids, max_new_tokens=4, **options)
    assert_close(*calls)


def test_a_shared_prefix_is_refused():
    model, ids = pfd("llama"), torch.arange(3, 9)[None]
    with pytest.raises(InputError, match="cached prefix"):
        model.generate(ids, cache=model(ids[:, :3]).cache, max_new_tokens=1)


def packed(inputs, rows):
    """A padded batch as TRL packs it. Each row ends in two or more tokens of padding."""
    real, parts = inputs["attention_mask"].bool().view(rows, -1), {}
    parts["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1, torch.arange(40))
    parts["input_ids"] = (inputs["input_ids"], torch.zeros(40).long())
    parts["labels"] = (inputs["labels"], torch.full((40,), -100))
    width = real.sum(1).max() + 2
    return {
        name: torch.stack(
            [
                torch.cat([row[own], pad])[:width]
                for row, own in zip(values.view(rows, -1), real, strict=True)
            ]
        )
        for name, (values, pad) in parts.items()
    } | {"use_cache": False}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("features", ["adapted", "base"])
def test_packed_rows_train_as_a_padded_batch_does(rows, features):
    inputs, found = tiny.batch("llama"), []
    inputs["labels"][1, 3:5] = inputs["input_ids"][1, 3:5]  # a shorter prompt
    for batch in (inputs, packed(inputs, rows)):
        model = pfd("llama", features=features)
        model.gradient_checkpointing_enable()
        with routing(model) as calls:
            gradients = tiny.gradients(model, batch)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        found.append((calls, gradients, model.state_dict()))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_packed_rows_without_prompts_are_refused():
    inputs = packed(tiny.batch("llama"), 1)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["position_ids"] == 0, -100)
    with pytest.raises(InputError, match="empty prompt"):
        pfd("llama")(**inputs)
    with pytest.raises(InputError, match="Pad them"):
        pfd("roberta")(inputs["input_ids"], position_ids=inputs["position_ids"])


@pytest.mark.parametrize("kind", ["vit", "t5", "llama"])
def test_task_weights_name_the_task_of_each_prompt(kind):
    model = pfd(kind, top_k=1).train()
    before = tiny.snapshot(model)
    for task in range(3):
        weights = ab.task_weights(model, tiny.batch(kind, seed=9, task=task))
        assert weights.argmax(1).tolist() == [task] * 4
        assert_close(weights.sum(1), torch.ones(4))
    assert model.training
    assert_same(model.state_dict(), before)
