"""What release 8c35342 stored opens whole, and gives the same outputs. See format_1/README.md."""

import json
import runpy
import shutil
from importlib import import_module

import pandas as pd
import pytest
import torch
from peft import PeftModel
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from safetensors.torch import load_file
from torch.testing import assert_close

import adapterbook as ab
from adapterbook.compare import compare
from adapterbook.runs import Record, training
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from adapterbook.runs.training import predict, saved, score
from stored_samples import (
    SAMPLES,
    STEPS,
    STOP,
    adamw,
    batch,
    load_base,
    logits,
    read_optimizer,
    take_steps,
)

for baseline in ("loretta", "o_lora", "s2ft", "sapt", "wegeft"):
    import_module(f"adapterbook.baselines.{baseline}")


def read(path):
    return json.loads((SAMPLES / path).read_text())


ADAPTERS = load_file(SAMPLES / "adapters" / "outputs.safetensors")
KEYS, ANSWERS = read("runs/keys.json"), read("runs/answers.json")
#: Another CPU rounds differently, and a few steps of Adam enlarge that.
OUTPUTS, LOSSES = {"atol": 1e-4, "rtol": 1e-4}, {"atol": 2e-3, "rtol": 2e-3}


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Work in a copy of the samples."""
    monkeypatch.chdir(folder := shutil.copytree(SAMPLES, tmp_path / "samples"))
    return folder


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr(training, "train", lambda *_: pytest.fail("A run was trained again."))


def stored_record(name):
    return Record.read(SAMPLES / "runs" / "results" / f"{KEYS[name]}.json")


def open_adapter(name, folder=None, **options):
    folder, base = folder or SAMPLES / "adapters" / name, load_base(name.split("-")[1])
    return PeftModel.from_pretrained(base, folder, strict_adapter_check="error", **options)


def tensors(folder):
    return load_file(folder / "adapter_model.safetensors")


def within(stored, like):
    """Cut from ``like`` the fields that were added since ``stored`` was written."""
    if isinstance(stored, dict):
        return {name: within(value, like[name]) for name, value in stored.items()}
    return like


def test_every_adapter_type_has_a_sample():
    sampled = {read(f"adapters/{name}/adapter_config.json")["peft_type"] for name in ADAPTERS}
    assert sampled == {key for key in PEFT_TYPE_TO_CONFIG_MAPPING if key.startswith("ADAPTERBOOK")}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_the_same_logits_and_is_saved_again_whole(name, tmp_path):
    model, base = open_adapter(name), name.split("-")[1]
    assert_close(logits(model, base), ADAPTERS[name], **OUTPUTS)
    model.save_pretrained(tmp_path)
    # Format 1 left the adapter's name in the keys of nested tensors.
    stored = {
        k.replace(".default.", "."): v for k, v in tensors(SAMPLES / "adapters" / name).items()
    }
    assert_close(within(stored, tensors(tmp_path)), stored, atol=0, rtol=0)
    assert_close(logits(open_adapter(name, tmp_path), base), ADAPTERS[name], **OUTPUTS)


@pytest.mark.parametrize("base", ["bert", "roberta"])
@pytest.mark.parametrize("method", ["sd_lora", "pfd"])
def test_a_grown_head_goes_on_to_a_next_task(method, base, tmp_path):
    torch.manual_seed(0)
    model = open_adapter(name := f"{method}-{base}")
    ab.next_task(model, new_classes=2)
    losses = take_steps(model, adamw(model), batch(base, 3), 15)
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path)
    old, new = tensors(SAMPLES / "adapters" / name), tensors(tmp_path)
    (head,) = (key.removesuffix("open_weight") for key in old if key.endswith("open_weight"))
    for part in ("weight", "bias"):
        rows = torch.cat([old[f"{head}closed_{part}"], old[f"{head}open_{part}"]])
        assert torch.equal(new[f"{head}closed_{part}"], rows)
    for key in (key for key in old if key.endswith(".old_A")):
        assert len(new[key]) == 6
        assert torch.equal(new[key][:4], old[key])
    found = logits(model, base)
    assert found.shape == (6, 8)
    assert_close(logits(open_adapter(name, tmp_path), base), found)


@pytest.mark.parametrize("name", ["lift", "adamss", "coto"])
def test_a_users_optimiser_goes_on_where_it_stopped(name):
    folder = SAMPLES / "loops" / name
    model = PeftModel.from_pretrained(load_base("llama"), folder, is_trainable=True)
    ab.attach(model, optimizer := adamw(model), STEPS, ab.CoTo() if name == "coto" else None)
    optimizer.load_state_dict(read_optimizer(folder / "optimizer.json"))
    losses = take_steps(model, optimizer, batch("llama", 0), STEPS - STOP)
    assert_close(losses, read(folder / "losses.json"), **LOSSES)
    assert optimizer.param_groups[0]["adapterbook"]["done"] == STEPS


@pytest.mark.parametrize("name", KEYS)
def test_a_record_opens_whole_under_its_key(name):
    record, stored = stored_record(name), read(f"runs/results/{KEYS[name]}.json")
    assert record.spec.key == KEYS[name]
    assert within(stored, json.loads(record.text())) == stored


@pytest.mark.usefixtures("untrained")
def test_the_records_of_a_store_are_found_again(copied):
    records = [stored_record(name) for name in KEYS]
    runner = Runner(Store(folder=copied / "runs"), Session(workers=0))
    found = runner.run([record.spec for record in records])
    assert [record.outcome for record in found] == [record.outcome for record in records]


@pytest.mark.usefixtures("untrained")
def test_a_study_of_stored_weights_gives_its_stored_results(copied):
    (copied / "runs" / "results" / f"{KEYS['study']}.json").unlink()
    stored = stored_record("study")
    (again,) = Runner(Store(folder=copied / "runs"), Session(workers=0)).run([stored.spec])
    assert again.outcome.probes == pytest.approx(stored.outcome.probes)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_runs_folder_gives_the_same_answers(name, copied):
    record, folder = stored_record(name), copied / "runs" / "weights" / KEYS[name] / "adapter"
    assert predict(folder, saved.tasks_of(record.spec)[-1].validation[:]) == ANSWERS[name]
    assert score(folder) == pytest.approx(record.score)


@pytest.mark.parametrize("name", ["lift", "adamss", "sd_lora", "local"])
def test_a_checkpoint_resumes_to_the_same_losses(name, copied):
    record, steps = stored_record(name), []
    outcome = training.train(record.spec, copied / "stopped" / name, lambda n, _: steps.append(n))
    assert steps[0] == 6
    assert_close(outcome.curves["loss"], record.outcome.curves["loss"], **LOSSES)


@pytest.mark.parametrize("name", ["lora", "coto", "lift", "adamss", "sd_lora", "pfd"])
def test_a_stored_spec_trains_to_the_same_losses(name, tmp_path):
    record = stored_record(name)
    outcome = training.train(record.spec, tmp_path)
    assert_close(outcome.curves["loss"], record.outcome.curves["loss"], **LOSSES)
    assert outcome.data["fingerprint"] == record.outcome.data["fingerprint"]


def test_a_comparisons_load_script_prints_the_same(copied, capsys):
    runpy.run_path(str(copied / "comparison" / "load.py"))
    assert capsys.readouterr().out == (SAMPLES / "printed.txt").read_text()


@pytest.mark.usefixtures("untrained")
def test_a_comparison_is_taken_up_again_without_training(copied):
    compare("rows.csv", scale="smoke", methods="lora", out="comparison")
    old, new = SAMPLES / "comparison", copied / "comparison"
    table = pd.read_csv(old / "results.csv")
    pd.testing.assert_frame_equal(pd.read_csv(new / "results.csv")[table.columns], table)
    assert_close(tensors(new / "adapter"), tensors(old / "adapter"), atol=0, rtol=0)
    assert read(new / "adapter" / "labels.json") == read(old / "adapter" / "labels.json")
