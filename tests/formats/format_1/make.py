"""How release 8c35342 wrote the samples beside this file. See README.md."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import adapterbook as ab
from adapterbook.compare import compare
from adapterbook.methods.bridge import method_of
from adapterbook.runs import Study
from adapterbook.runs.runner import Runner
from adapterbook.runs.session import Session
from adapterbook.runs.store import Store
from adapterbook.runs.training import checkpoints, predict, saved, tiny, train
from stored_samples import SAMPLES, STEPS, STOP, adamw, batch, load_base, logits, take_steps
from training_specs import make


def dump(value, path):
    def tensor(each):
        return {"tensor": each.tolist(), "dtype": str(each.dtype).removeprefix("torch.")}

    Path(path).write_text(json.dumps(value, default=tensor) + "\n")


def models():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 1}
    encoder = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, **shape}
    tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=24, **shape)).save_pretrained("models/llama")
    config = tf.RobertaConfig(vocab_size=24, max_position_embeddings=16, **encoder)
    tf.RobertaModel(config).save_pretrained("models/roberta")
    config = tf.BertConfig(vocab_size=259, max_position_embeddings=32, **encoder)
    tf.BertModel(config).save_pretrained("models/bert")
    tiny.tokenizer("bert").save_pretrained("models/bert")
    ids = 3 + torch.randint(5, (4, 4, 7)) + 5 * torch.arange(4)[:, None, None]
    ids[:, 1, -1] = 1
    save_file({"ids": ids}, "inputs.safetensors")


def adapters():
    def rival(path, **options):
        return resolve_name(f"adapterbook.baselines.{path}")(**options)

    configs = {
        "lift-llama": ab.LiftConfig(r=1, refresh_every=2),
        "adamss-llama": ab.AdaMSSConfig(subspaces=3, basis_rank=4),
        "sd_lora-llama": ab.SDLoraConfig(r=2),
        "pfd-llama": ab.PFDConfig(r=2),
        "wegeft-llama": rival("wegeft.WeGeFTConfig", r=2),
        "loretta-llama": rival("loretta.LorettaConfig", r=2, tensor_rank=2),
        "s2ft-llama": rival("s2ft.S2FTConfig", share=0.5),
        "o_lora-llama": rival("o_lora.OLoraConfig", r=2),
        "sapt-llama": rival("sapt.SaptConfig", r=2, bottleneck=3),
        "lift-bert": ab.LiftConfig(r=1, refresh_every=2),
        "adamss-roberta": ab.AdaMSSConfig(subspaces=3, basis_rank=4, task_type="SEQ_CLS"),
        "sd_lora-bert": ab.SDLoraConfig(r=2),
        "sd_lora-roberta": ab.SDLoraConfig(r=2, task_type="SEQ_CLS"),
        "pfd-bert": ab.PFDConfig(r=2, task_type="SEQ_CLS"),
        "pfd-roberta": ab.PFDConfig(r=2),
    }
    outputs = {}
    for name, config in configs.items():
        torch.manual_seed(0)
        model = get_peft_model(load_base(base := name.split("-")[1]), config)
        method = method_of(model)
        for task in range(3 if method.continual else 1):
            if task:
                ab.next_task(model, new_classes=2 * (base != "llama"))
            ab.attach(model, optimizer := adamw(model), 5)
            take_steps(model, optimizer, batch(base, task), 5)
            method.end_task([batch(base, task)])
        model.save_pretrained(f"adapters/{name}")
        outputs[name] = logits(model, base)
    save_file(outputs, "adapters/outputs.safetensors")


def loops():
    configs = {
        "lift": ab.LiftConfig(r=1, refresh_every=3),
        "adamss": ab.AdaMSSConfig(subspaces=3, basis_rank=4, target_subspaces=2),
        "coto": LoraConfig(r=2),
    }
    for name, config in configs.items():
        torch.manual_seed(0)
        model, inputs = get_peft_model(load_base("llama"), config), batch("llama", 0)
        ab.attach(model, optimizer := adamw(model), STEPS, ab.CoTo() if name == "coto" else None)
        take_steps(model, optimizer, inputs, STOP)
        model.save_pretrained(f"loops/{name}")
        dump(optimizer.state_dict(), f"loops/{name}/optimizer.json")
        dump(take_steps(model, optimizer, inputs, STEPS - STOP), f"loops/{name}/losses.json")


def runs():
    two = {"tasks": 2, "max_eval": 16}
    specs = {
        "lora": make("dinov2", "lora", {"r": 2}, steps=8),
        "coto": make("roberta", "coto", {"r": 2}, steps=8, warmup=0.3),
        "lift": make("llama", "lift", {"r": 1, "refresh_every": 3}, steps=8),
        "adamss": make("vit", "adamss", {"subspaces": 3, "basis_rank": 6}, steps=8, head_lr=0.01),
        "sd_lora": make("vit", "sd_lora", {"r": 2}, data=two, head_lr=0.01, alpha_lr=0.05),
        "pfd": make("t5", "pfd", {"r": 2}, data=two),
        "local": make("roberta", "lora", {"r": 2}, steps=30).but(model="models/bert"),
        "ease": make("vit", "ease", {"width": 2}, data=two),
        "inf_lora": make("vit", "inf_lora", {"r": 2}, data=two),
        "l2p": make("vit", "l2p", {"pool": 4, "length": 2, "chosen": 2}, data=two),
    }
    study = Study(name="pruning", options={"keep": ["every_other"], "sparsity": [0.5]})
    specs["study"] = specs["lora"].but(study=study)
    Runner(Store(folder=Path("runs")), Session(workers=0)).run(specs.values())
    dump({name: spec.key for name, spec in specs.items()}, "runs/keys.json")
    answers = {}
    for name, spec in specs.items():
        if name in ("coto", "lift", "pfd"):
            shutil.rmtree(f"runs/weights/{spec.key}")
        elif not spec.study:
            rows = saved.tasks_of(spec)[-1].validation[:]
            answers[name] = predict(f"runs/weights/{spec.key}/adapter", rows)
    dump(answers, "runs/answers.json")

    def stop(done, total):
        if done == 5:
            raise KeyboardInterrupt

    checkpoints.INTERVAL, interval = 0.0, checkpoints.INTERVAL
    for name in ("lift", "adamss", "sd_lora", "local"):
        with suppress(KeyboardInterrupt):
            train(specs[name], Path("stopped", name), stop)
    checkpoints.INTERVAL = interval


def comparison():
    rows = ["text,label"]
    for row in range(60):
        letters = ("ab", "cd", "ef")[row % 3]
        text = "".join(letters[int(bit)] for bit in f"{row * 37:012b}")
        rows.append(f"{text},{('low', 'middle', 'high')[row % 3]}")
    Path("rows.csv").write_text("\n".join(rows) + "\n")
    result = compare("rows.csv", scale="smoke", methods="lora", out="comparison")
    for folder in Path("comparison/runs/weights").iterdir():
        if folder.name != result.saved["adapter"].spec.key:
            shutil.rmtree(folder)
    printed = subprocess.check_output([sys.executable, "comparison/load.py"], text=True)
    Path("printed.txt").write_text(printed)


def tidy():
    for folder in ("runs/state", "comparison/runs/state"):
        shutil.rmtree(folder)
    for path in [*SAMPLES.glob("*/**/README.md"), Path("comparison/report.html")]:
        path.unlink()
    for path in SAMPLES.rglob("*.json"):
        path.write_text(path.read_text().replace(str(SAMPLES), "/moved"))


if __name__ == "__main__":
    os.chdir(SAMPLES)
    for step in (models, adapters, loops, runs, comparison, tidy):
        step()
