"""Two CPU ranks under FSDP2, against one process."""

import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.weights import is_sharded
from fsdp_on_cpus import shard_on_cpus
from warm import run_on_two_ranks

STEPS, SAVED = 4, 2
#: Each case's method, model, and options for FSDP. Left to itself, Accelerate fails on the
#: embeddings of ViT, RoBERTa and T5. CoTo's checkpoint comes before some of its gates have opened.
TRAINER = {f"trainer-{method}": (method, "llama", {}) for method in tiny.FIVE}
TRAINER["trainer-sd_lora"] = ("sd_lora", "vit", {"transformer_layer_cls_to_wrap": "ViTLayer"})
ROBERTA = {"transformer_cls_names_to_wrap": ["RobertaLayer"], "cpu_ram_efficient_loading": True}
LOOP = {
    "loop-coto": ("coto", "llama", {"state_dict_type": "SHARDED_STATE_DICT"}),
    "loop-pfd": ("pfd", "roberta", {"activation_checkpointing": True, **ROBERTA}),
    "loop-pfd-t5": ("pfd", "t5", {"ignored_modules": r".*\.(shared|embed_tokens|lm_head)"}),
    "loop-lift-4bit": ("lift", "4bit", {}),
}
CASES = TRAINER | LOOP


def base(method, kind, folder):
    if kind != "4bit":
        return tiny.base(kind, layers=3 if method == "coto" else 2)
    config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage="float32")
    load = tf.AutoModelForCausalLM.from_pretrained
    return load(folder / "base", quantization_config=config, device_map="cpu")


def build(method, kind, folder, seed=0):
    torch.manual_seed(0 if method == "coto" else seed)  # our adapters start from the first rank's
    config = tiny.FIVE[method](**{"target_modules": ["query"]} if method == "lift" else {})
    return get_peft_model(base(method, kind, folder), config)


def open_task(model, kind, task):
    """Return the options of a task's batches."""
    classifies = kind in ("vit", "roberta")
    if task:
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        ab.next_task(model, 2 * classifies)
    return {"task": task, "classes": (3, 5) if task else (0, 3)}


def under_trainer(method, kind, options, folder, out, ranks, resume):
    model = build(method, kind, folder, seed=dist.get_rank() if ranks > 1 else 0)
    tasks, accumulate = 1 + (method in tiny.CONTINUAL), 1 + (method == "lift")
    for task in range(tasks):
        data = tiny.batch(kind, size=8 * STEPS, **open_task(model, kind, task))
        if resume and task < tasks - 1:
            continue
        arguments = tf.TrainingArguments(
            out / str(task),
            per_device_train_batch_size=8 // ranks // accumulate,
            gradient_accumulation_steps=accumulate,
            max_steps=STEPS,
            save_steps=SAVED,
            learning_rate=0.02,
            adam_epsilon=1e-3,  # or Adam would blow the rounding of a zero gradient up
            use_cpu=True,
            disable_tqdm=True,
            fsdp=ranks > 1,
            fsdp_config=options,
        )
        rows = [{name: column[i] for name, column in data.items()} for i in range(8 * STEPS)]
        callbacks = [ab.Callback(coto=tiny.gates(method))]
        trainer = tf.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        trainer.train(str(out / str(task) / f"checkpoint-{SAVED}") if resume else None)
    trainer.save_model(out / "adapter")
    return model


def in_a_loop(method, kind, options, folder, out, ranks, resume):
    rank = dist.get_rank() if ranks > 1 else 0
    model = build(method, kind, folder, seed=rank)
    kind, tasks = "llama" if kind == "4bit" else kind, 1 + (method in tiny.CONTINUAL)
    for task in range(tasks):
        data = open_task(model, kind, task)
        if resume and task < tasks - 1:
            continue
        batches = [tiny.batch(kind, seed=step, size=4, **data) for step in range(STEPS)]
        if kind == "llama":  # so that the ranks' mean losses weigh tokens alike
            batches = [{name: column[:, :6] for name, column in b.items()} for b in batches]
        batches = [{name: c.chunk(ranks)[rank] for name, c in b.items()} for b in batches]
        plugin = FullyShardedDataParallelPlugin(
            2, auto_wrap_policy="transformer_based_wrap", **options
        )
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin if ranks > 1 else None)
        optimizer = tiny.adamw(model, betas=(0.9, 0.999), eps=1e-3)
        ab.attach(model, optimizer, STEPS, coto=tiny.gates(method))
        model, optimizer = accelerator.prepare(model.train(), optimizer)
        if resume:
            accelerator.load_state(out / str(task))
        for step in range(SAVED if resume else 0, STEPS):
            accelerator.backward(model(**batches[step]).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step + 1 == SAVED:
                accelerator.save_state(out / str(task))
        if method in tiny.CONTINUAL:
            ab.fit_means(model, batches)
    model.save_pretrained(out / "adapter", is_main_process=rank == 0)
    return model


def run(case, folder, ranks, resume=False):
    method, kind, options = CASES[case]
    train = in_a_loop if case in LOOP else under_trainer
    AcceleratorState._reset_state()
    model = train(method, kind, options, folder, folder / f"{case}-{ranks}", ranks, resume)
    return model, tiny.logits(model, kind.replace("4bit", "llama"))


def refusals(folder):
    """Yield the errors of an adapter that FSDP has sharded, and of merging a sharded base."""
    for attached in (False, True):
        AcceleratorState._reset_state()
        accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(2))
        optimizer = tiny.adamw(model := build("sd_lora", "llama", folder))
        if attached:
            ab.attach(model, optimizer, 1)
        accelerator.prepare(model, optimizer)
        with pytest.raises(InputError) as refusal:
            model.merge_adapter() if attached else ab.attach(model, optimizer, 1)
        yield str(refusal.value)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny.base("llama").save_pretrained(folder / "base")
    run_on_two_ranks(__file__, folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_resume_and_save_as_one_process_does(folder, case):
    first, second = (load_file(folder / f"{case}.{rank}") for rank in range(2))
    tiny.assert_same(first, second)
    tiny.assert_same(first["resumed"], first["unbroken"])
    assert_close(first["unbroken"], run(case, folder, ranks=1)[1], atol=2e-3, rtol=2e-3)
    method, kind, _ = CASES[case]
    loaded = PeftModel.from_pretrained(base(method, kind, folder), folder / f"{case}-2/adapter")
    assert_close(tiny.logits(loaded, kind.replace("4bit", "llama")), first["unbroken"])


def test_what_cannot_work_is_refused(folder):
    late, merging = (folder / "refusals").read_text().splitlines()
    assert "before its prepare" in late
    assert "merge it in one process" in merging


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), PartialState(cpu=True).process_index
    with patch.object(AcceleratorState, "__init__", shard_on_cpus):
        for case in sys.argv[2:] or CASES:
            model, unbroken = run(case, root, ranks=2)
            weight = next(w for n, w in model.named_parameters() if "base_layer.weight" in n)
            assert is_sharded(weight)
            assert 2 * weight.to_local().numel() == weight.numel()
            found = {"unbroken": unbroken, "resumed": run(case, root, ranks=2, resume=True)[1]}
            save_file(found, root / f"{case}.{rank}")
        (root / "refusals").write_text("\n".join(refusals(root)))
    dist.destroy_process_group()
