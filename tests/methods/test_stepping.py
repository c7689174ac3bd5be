"""The methods under Trainer and in a loop of one's own: schedules, resuming, loss scaling."""

import copy
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from tiny import assert_same

CASES = {
    "coto": {},
    "lift": {},
    "lift:gradient": {"criterion": "gradient"},
    "lift:movement": {"criterion": "movement"},
    "adamss": {"freeze_every": 0.25},
    "sd_lora": {},
    "pfd": {},
}
every_case = pytest.mark.parametrize("case", CASES)


def build(case, dtype=torch.float32):
    """A model in the middle of its life, and CoTo's gates if it is to have them."""
    if case != "coto":
        return tiny.adapted(case.split(":")[0], "llama", 2, dtype, **CASES[case]), None
    torch.manual_seed(0)
    model = get_peft_model(tiny.base("llama").to(dtype), LoraConfig(r=2))
    return tiny.disturb(model), ab.CoTo()


def trainer(model, coto, folder, extra=None, **options):
    data = {**tiny.batch("llama", size=48), **(extra or {})}
    rows = [{name: column[i] for name, column in data.items()} for i in range(48)]
    options = {
        "max_steps": 12,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "logging_steps": 1,
        **options,
    }
    args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **options)
    return Trainer(model, args, train_dataset=rows, callbacks=[ab.Callback(coto=coto)])


@every_case
def test_trainer_resumes_exactly(case, tmp_path):
    unbroken = trainer(*build(case), tmp_path, save_strategy="steps", save_steps=5)
    unbroken.train()
    resumed = trainer(*build(case), tmp_path)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(
    ("case", "key", "first", "last"),
    [("coto", "p", 1 / 9, 1), ("adamss", "active_subspaces", 12, 3)],
)
def test_trainer_runs_the_schedule_and_logs_it(case, key, first, last, tmp_path):
    (run := trainer(*build(case), tmp_path)).train()
    curve = [entry[f"adapterbook/{key}"] for entry in run.state.log_history[:-1]]
    assert (curve[0], curve[-1]) == (first, last)


def test_trainer_refreshes_lifts_masks(tmp_path):
    (run := trainer(*build("lift"), tmp_path)).train()
    assert all(len(update.past_indices) for update in tiny.updates(run.model)[:2])


@every_case
def test_accumulation_is_a_big_batch(case, tmp_path):
    states = []
    for size in (8, 2):
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        (run := trainer(*build(case), tmp_path, optim="sgd", max_steps=6, **split)).train()
        states.append(run.model.state_dict())
    assert_close(*states, atol=1e-5, rtol=1e-4)


@every_case
@pytest.mark.parametrize("attach_first", [True, False])
def test_a_loop_of_ones_own_resumes_exactly_in_bf16(case, attach_first, tmp_path):
    model, coto = build(case, torch.bfloat16)
    ab.attach(model, optimizer := tiny.adamw(model), 12, coto=coto)
    tiny.train(model, "llama", 5, optimizer)
    model.save_pretrained(tmp_path)
    state = copy.deepcopy(optimizer.state_dict())
    tiny.train(model, "llama", 12, optimizer, start=5)

    resumed = PeftModel.from_pretrained(tiny.base("llama").bfloat16(), tmp_path, is_trainable=True)
    optimizer = tiny.adamw(resumed)
    moves = [
        lambda: optimizer.load_state_dict(state),
        lambda: ab.attach(resumed, optimizer, 12, coto),
    ]
    for move in moves[:: -1 if attach_first else 1]:
        move()
    tiny.train(resumed, "llama", 12, optimizer, start=5)
    assert_same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("case", [case for case in CASES if case != "pfd"])
@pytest.mark.parametrize("fused", [True, False])
def test_loss_scaling_and_skipped_steps_change_nothing(case, fused):
    states = []
    for scaling in (False, True):
        model, coto = build(case)
        ab.attach(model.train(), optimizer := tiny.adamw(model, fused=fused), 8, coto=coto)
        scaler = torch.amp.GradScaler("cpu", enabled=scaling)
        for step in range(8):
            for overflow in [torch.inf] * (scaling and step in (1, 4)) + [1]:
                scaler.scale(overflow * model(**tiny.batch("llama", step)).loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        states.append(model.state_dict())
    assert_close(*states)


@pytest.mark.parametrize("method", ["lift", "adamss"])
def test_leaving_out_the_hooks_raises_before_any_weight_moves(method):
    model = tiny.adapted(method, "vit")
    before = tiny.snapshot(model)
    with pytest.raises(InputError, match=r"callbacks=\[adapterbook.Callback\(\)\]"):
        tiny.train(model, "vit", 1, tiny.adamw(model))
    assert_same(model.state_dict(), before)


def test_an_optimiser_of_another_model_is_refused():
    with pytest.raises(InputError, match="does not train this adapter"):
        ab.attach(tiny.adapted("lift", "vit"), tiny.adamw(tiny.base("vit")), 10)


@pytest.mark.parametrize("method", tiny.CONTINUAL)
def test_an_optimiser_or_trainer_of_an_earlier_task_is_refused(method, tmp_path):
    model = tiny.adapted(method, "llama")
    optimizer, run = tiny.train(model, "llama", 1), trainer(model, None, tmp_path, max_steps=1)
    run.train()
    ab.next_task(model)
    for again in (lambda: tiny.train(model, "llama", 1, optimizer), run.train):
        with pytest.raises(InputError, match="built for an earlier task"):
            again()


@pytest.mark.parametrize("case", ["coto", "sd_lora", "pfd"])
def test_gradients_from_eval_mode_are_refused_where_the_mode_matters(case):
    model, coto = build(case) if case != "sd_lora" else (tiny.adapted(case, "vit"), None)
    if case == "sd_lora":
        ab.next_task(model, new_classes=2)
    inputs = tiny.batch("vit", classes=(3, 5)) if case == "sd_lora" else tiny.batch("llama")
    ab.attach(model.eval(), optimizer := tiny.adamw(model), 10, coto=coto)
    model(**inputs).loss.backward()
    with pytest.raises(InputError, match="acts only in train mode"):
        optimizer.step()
    model.train()(**inputs).loss.backward()
    model.eval()
    optimizer.step()


@pytest.mark.parametrize("method", ["lift", "adamss", "sd_lora"])
def test_eval_mode_trains_alike_where_it_does_not_matter(method):
    model, twin = (tiny.adapted(method, "llama", tasks=2) for _ in range(2))
    tiny.train(twin, "llama", 4)
    ab.attach(model, optimizer := tiny.adamw(model), 4)
    for step in range(4):
        model(**tiny.batch("llama", step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("case", ["coto", "lift", "adamss", "sd_lora"])
def test_a_step_on_a_merged_adapter_is_refused(case):
    model, coto = build(case)
    model.enable_input_require_grads()  # as under checkpointing, so that the loss has a gradient
    ab.attach(model, optimizer := tiny.adamw(model), 10, coto=coto)
    model.merge_adapter()
    with pytest.raises(InputError, match="unmerge_adapter"):
        tiny.train(model, "llama", 1, optimizer)
    model.unmerge_adapter()
    before = tiny.logits(model, "llama")
    tiny.train(model, "llama", 1, optimizer)
    assert not torch.equal(tiny.logits(model, "llama"), before)


def test_a_loop_of_ones_own_refuses_replicas_in_one_process():
    model = torch.nn.DataParallel(tiny.adapted("lift", "vit"))
    model.device_ids = [0, 1]
    with pytest.raises(InputError, match="DataParallel"):
        ab.attach(model, tiny.adamw(model), 10)


def test_trainer_keeps_pfds_prompt_mask_when_it_withholds_labels(tmp_path):
    with pytest.raises(InputError, match="label smoothing"):
        trainer(*build("pfd"), tmp_path, label_smoothing_factor=0.1).train()
    extra = {"prompt_mask": (torch.arange(9) < 5).expand(48, 9)}
    (run := trainer(*build("pfd"), tmp_path, extra, label_smoothing_factor=0.1)).train()
    assert tiny.updates(run.model)[0].counts.tolist() == [8, 8 + 48]


ONLY_THE_METHODS = """
import sys
from adapterbook import *
ours = {name.split(".")[1] for name in sys.modules if name.startswith("adapterbook.")}
assert ours == {"analysis", "errors", "formats", "methods"}, ours
"""
RELOAD = """
import sys
import adapterbook
assert not {"torch", "matplotlib", "pandas", "IPython"} & set(sys.modules)
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
torch.manual_seed(77)
ids = torch.arange(3, 9)[None]
models = {name: AutoPeftModelForCausalLM.from_pretrained(name) for name in sys.argv[1:]}
save_file({name: model(ids).logits for name, model in models.items()}, "logits.safetensors")
"""


def test_transformers_may_import_peft_first_and_no_public_name_loads_the_experiments():
    program = (
        "import adapterbook as ab; from transformers import TrainerCallback\n"
        "assert issubclass(ab.Callback, TrainerCallback)\n" + ONLY_THE_METHODS
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_adapters_load_in_a_new_process_after_a_bare_import(tmp_path):
    tiny.base("llama").save_pretrained(tmp_path / "base")
    expected = {}
    for method in tiny.CONFIGS:
        model = tiny.adapted(method, "llama", tasks=2, task_type="CAUSAL_LM")
        tiny.train(model, "llama", 7)
        model.active_peft_config.base_model_name_or_path = str(tmp_path / "base")
        model.save_pretrained(tmp_path / method)
        expected[method] = model.eval()(torch.arange(3, 9)[None]).logits
    subprocess.run([sys.executable, "-c", RELOAD, *expected], cwd=tmp_path, check=True)
    assert_close(load_file(tmp_path / "logits.safetensors"), expected, atol=1e-6, rtol=1e-6)
