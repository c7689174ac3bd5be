"""A run that is stopped at any moment resumes to the same result."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch

from adapterbook.errors import InputError
from adapterbook.runs.training import saved, train
from training_specs import make, result, weights

TWO = {"tasks": 2, "max_eval": 8}
SPECS = {
    "coto": make("vit", "coto", {"lora_dropout": 0.3}, steps=6, accumulate=2, warmup=0.3),
    "depth": make("vit", "stochastic_depth", steps=6, head="fixed", augment=True),
    "dropout": make("vit", "progressive_dropout", steps=6),
    "lift": make("llama", "lift", {"r": 1, "refresh_every": 2}, steps=6),
    "lift:late": make("llama", "lift", {"refresh_every": 2}, steps=6, betas=(0.9, 0.999)),
    "adamss": make("vit", "adamss", {"subspaces": 3, "target_subspaces": 2}, steps=6),
    "adalora": make("roberta", "adalora", {"init_r": 4, "target_r": 2}, steps=6),
    "lora_pro": make("vit", "lora_pro", steps=6, weight_decay=0.1),
    "wegeft": make("gpt2", "wegeft", {"r": 2}, steps=6),
    "s2ft": make("llama", "s2ft", steps=6),
    "pissa": make("vit", "pissa", steps=6, optimizer="sgd"),
    "sd_lora": make("vit", "sd_lora", {"rank_schedule": [3, 2]}, data=TWO, steps=3, head="means"),
    "pfd": make("t5", "pfd", {"top_k": None}, data=TWO, steps=3),
    "pfd:noise": make("t5", "pfd", {"top_k": None, "noise": 1.0}, data=TWO, steps=3),
    "sapt": make("t5", "sapt", {"replay_share": 0.1}, data=TWO, steps=3),
    "o_lora": make("llama", "o_lora_adapter", data=TWO | {"final_only": True}, steps=3, replay=0.1),
    "lora": make("roberta", "lora", data=TWO, steps=3),
    "frozen": make("roberta", "frozen", data=TWO, steps=3),
    "full": make("gpt2", "full", data=TWO, steps=3),
}


class Killed(BaseException):
    pass


def kill(*args, **kwargs):
    raise Killed


def kill_at(step):
    return lambda done, total: done == step and kill()


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(saved, "INTERVAL", 0.0)


def assert_resumes(spec, whole, workdir, first_step):
    steps = []
    resumed = train(spec, workdir / "cut", lambda done, total: steps.append(done))
    assert steps == list(range(first_step, 7))
    assert result(resumed) == result(whole)
    torch.testing.assert_close(weights(workdir / "cut"), weights(workdir / "whole"), rtol=0, atol=0)
    assert [path.name for path in (workdir / "cut").iterdir()] == ["adapter"]


@pytest.mark.parametrize("name", SPECS)
def test_a_run_killed_again_and_again(name, tmp_path, monkeypatch):
    spec = SPECS[name]
    whole = train(spec, tmp_path / "whole")
    monkeypatch.setattr(saved, "INTERVAL", 0.0)
    for step in (1, 3, 4):  # in a sequence, the third step ends a task
        with pytest.raises(Killed):
            train(spec, tmp_path / "cut", kill_at(step))
    assert_resumes(spec, whole, tmp_path, first_step=5)


def test_a_run_keeps_lifts_entries_in_order_so_that_clipping_rounds_as_on_record(tmp_path):
    train(SPECS["lift"], tmp_path)
    masks = [mask for name, mask in weights(tmp_path).items() if name.endswith(".indices")]
    assert masks
    assert all((mask.diff() > 0).all() for mask in masks)


@pytest.mark.parametrize(
    ("owner", "name", "call", "first_step"),
    [
        (saved, "save_file", 2, 2),  # half of a checkpoint is written
        (saved, "save_file", 4, 4),  # the last whole one lies between two tasks
        (shutil, "rmtree", 3, 3),  # the one before is being removed
        (saved, "save", 1, 7),  # only the adapter remains to be written
    ],
)
@pytest.mark.usefixtures("eager")
def test_a_run_killed_while_it_writes(owner, name, call, first_step, tmp_path, monkeypatch):
    spec, real, calls = SPECS["sd_lora"], getattr(owner, name), []
    whole = train(spec, tmp_path / "whole")

    def dying(*args, **kwargs):
        calls.append(args)
        return kill() if len(calls) == call else real(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        with pytest.raises(Killed):
            train(spec, tmp_path / "cut")
    assert_resumes(spec, whole, tmp_path, first_step)


KILLED = """
import os, signal, sys
from adapterbook.runs import Spec
from adapterbook.runs.training import saved, train
saved.INTERVAL = 0.0
die = lambda done, total: done == 3 and os.kill(os.getpid(), signal.SIGKILL)
train(Spec.model_validate_json(sys.argv[1]), sys.argv[2], die)
"""


def test_a_process_that_gets_no_chance_to_clean_up(tmp_path):
    spec = SPECS["lift"]
    ended = subprocess.run([sys.executable, "-c", KILLED, spec.model_dump_json(), tmp_path / "cut"])
    assert ended.returncode == -signal.SIGKILL
    assert_resumes(spec, train(spec, tmp_path / "whole"), tmp_path, first_step=4)


def test_a_short_run_writes_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(saved.Checkpoints, "save", kill)
    assert train(make(), tmp_path).status == "finished"


@pytest.mark.usefixtures("eager")
def test_a_damaged_checkpoint_is_named_and_another_runs_is_ignored(tmp_path):
    with pytest.raises(Killed):
        train(make(), tmp_path, kill_at(2))
    (file,) = tmp_path.glob("checkpoints/*/adapter_model.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"adapter_model\.safetensors.*start the run again"):
        train(make(), tmp_path)
    assert result(train(make(seed=1), tmp_path)) == result(train(make(seed=1), tmp_path / "new"))
