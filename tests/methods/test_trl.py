"""All five methods under TRL's SFTTrainer and DPOTrainer."""

import math

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, clone_chat_template

import adapterbook as ab
import tiny
from adapterbook.errors import InputError

WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", *"abcdefghijklmnop"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }} </s> {% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
PAIRS = [("a b c", "k l"), ("d e", "m"), ("f g h i", "n o p"), ("b j", "l k")]
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
QUIET |= {"logging_steps": 1, "learning_rate": 0.005, "max_steps": 4}
every_method = pytest.mark.parametrize("method", tiny.FIVE)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **marks)


def said(role, text):
    return [{"role": role, "content": text}]


TEXTS = [{"prompt": f"user {q} assistant", "completion": f" {a}"} for q, a in PAIRS]
TURNS = [{"prompt": said("user", q), "completion": said("assistant", a)} for q, a in PAIRS]
CHATS = [{"messages": row["prompt"] + row["completion"]} for row in TURNS]


def run(kind, args, model, method, rows, **options):
    torch.manual_seed(0)
    trainer = kind(
        model,
        args=args,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer(),
        callbacks=[ab.Callback(tiny.gates(method))],
        **options,
    )
    trainer.train()
    return trainer.model, [entry["loss"] for entry in trainer.state.log_history[:-1]]


def sft(method, folder, rows, **options):
    """Train on all the rows at each step, after a first task if the method learns several."""
    torch.manual_seed(0)
    if method in tiny.CONTINUAL:
        ab.next_task(model := tiny.adapted(method, "llama", task_type="CAUSAL_LM"))
    else:
        model = get_peft_model(tiny.base("llama"), tiny.FIVE[method](task_type="CAUSAL_LM"))
    return run(SFTTrainer, SFTConfig(folder, **QUIET, **options), model, method, rows)


@every_method
def test_every_form_of_the_same_data_trains_alike_under_sft(method, tmp_path):
    model, losses = sft(method, tmp_path, TEXTS)
    assert losses[-1] < losses[0]
    for rows, options in [
        (TURNS, {"padding_free": True, "max_length": None}),
        (CHATS, {"assistant_only_loss": True, "packing": True, "max_length": 20}),
    ]:
        other, theirs = sft(method, tmp_path, rows, **options)
        assert theirs == pytest.approx(losses, abs=1e-3)
        assert_close(tiny.logits(other, "llama"), tiny.logits(model, "llama"), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("rows", "options", "remedy"),
    [
        (CHATS, {}, "assistant_only_loss=True"),
        (CHATS, {"packing": True}, "assistant_only_loss=True"),
        (TEXTS, {"packing": True, "packing_strategy": "wrapped"}, "packing_strategy='bfd'"),
    ],
)
def test_pfd_refuses_data_in_which_it_cannot_find_the_prompts(rows, options, remedy, tmp_path):
    with pytest.raises(InputError, match=remedy):
        sft("pfd", tmp_path, rows, **options)


def test_a_template_that_adds_tokens_is_refused_and_the_remedy_works(tmp_path):
    (source := tokenizer()).add_tokens(["<new>"])
    source.save_pretrained(tmp_path)
    args = SFTConfig(tmp_path, chat_template_path=str(tmp_path), **QUIET)
    with pytest.raises(InputError, match="clone_chat_template"):
        run(SFTTrainer, args, tiny.base("llama"), "lift", TURNS, peft_config=ab.LiftConfig())
    base, *_ = clone_chat_template(tiny.base("llama"), tokenizer(), str(tmp_path))
    config = ab.LiftConfig(modules_to_save=["embed_tokens", "lm_head"])
    args = SFTConfig(tmp_path, **QUIET)
    _, losses = run(SFTTrainer, args, base, "lift", TURNS, peft_config=config)
    assert losses[-1] < losses[0]


def dpo(model, method, folder, chat=False, **options):
    wrong = said("assistant", "a a") if chat else " a a"
    rows = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": wrong}
        for row in (TURNS if chat else TEXTS)
    ]
    model, losses = run(DPOTrainer, DPOConfig(folder, **QUIET), model, method, rows, **options)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < losses[0]
    return model


@every_method
def test_dpo_starts_at_ln_2_from_a_config_and_all_but_pfd_then_merge(method, tmp_path):
    model = dpo(tiny.base("llama"), method, tmp_path, peft_config=tiny.FIVE[method]())
    expected = tiny.logits(model, "llama")
    if method == "pfd":
        with pytest.raises(InputError, match="cannot be merged"):
            model.merge_and_unload()
    else:
        assert_close(tiny.logits(model.merge_and_unload(), "llama"), expected, atol=1e-4, rtol=1e-4)


@every_method
def test_dpo_starts_at_ln_2_from_a_saved_adapter_and_keeps_that_as_its_reference(method, tmp_path):
    (model := sft(method, tmp_path, TEXTS)[0]).save_pretrained(tmp_path)
    expected = tiny.logits(model, "llama")
    model = PeftModel.from_pretrained(tiny.base("llama"), tmp_path, is_trainable=True)
    dpo(model, method, tmp_path, chat=True).set_adapter("ref")
    assert_close(tiny.logits(model, "llama"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", tiny.CONTINUAL)
def test_dpo_starts_at_ln_2_as_a_new_task(method, tmp_path):
    ab.next_task(model := tiny.adapted(method, "llama", tasks=2))
    dpo(model, method, tmp_path)


def test_pfd_routes_a_chosen_and_a_rejected_answer_alike(tmp_path):
    with ab.routing(model := tiny.adapted("pfd", "llama", tasks=2)) as calls:
        dpo(model, "pfd", tmp_path)
    assert len(calls) == QUIET["max_steps"]
    for weights in (weights for call in calls for weights in call.values()):
        assert_close(*weights.chunk(2))
