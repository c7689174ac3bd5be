"""Models on a mock hub: conversions, gates, and the memory that is counted from a config."""

import hashlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi, constants, set_client_factory
from huggingface_hub.utils import _http, httpx
from transformers import LlamaConfig, safetensors_conversion

from adapterbook.errors import InputError
from adapterbook.runs.estimate import Needs
from adapterbook.runs.lab import Lab
from adapterbook.runs.training import models, needs_of, saved, score, train
from adapterbook.runs.training.learner import TOKENS
from training_specs import make

MAIN, CONVERTED = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve ``org/pickled`` and ``org/safe``. ``org/gated`` is gated, and no other exists."""
    base = models.load_base("tiny/llama", "generation")
    base.model.save_pretrained(folder := tmp_path / "model")
    base.processor.save_pretrained(folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    state = SimpleNamespace(asked=[], author="SFconvertbot", up=True)

    def answer(request):
        state.asked.append(request.url.path)
        if not state.up:
            raise httpx.ConnectError("no network")
        if "/blocked" in request.url.path:
            return httpx.Response(403)
        if "/tree/" in request.url.path:
            return httpx.Response(200, json=[])
        found = re.fullmatch(r"/org/(\w+)/resolve/(refs/pr/7|\w+)/(.+)", request.url.path)
        if not found or found[1] not in ("pickled", "safe"):
            code = "GatedRepo" if "/gated" in request.url.path else "RepoNotFound"
            return httpx.Response(401, headers={"X-Error-Code": code})
        model, revision, name = found.groups()
        commit = {"main": MAIN, "refs/pr/7": CONVERTED}.get(revision, revision)
        pickled = (model, commit, name) == ("pickled", MAIN, "model.safetensors")
        if name not in files or pickled:
            return httpx.Response(
                404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}
        return httpx.Response(200, headers=headers, content=files[name])

    def pull_request(*_, **__):
        return SimpleNamespace(num=7, author=state.author)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: SimpleNamespace(private=False))
    monkeypatch.setattr(HfApi, "get_discussion_details", pull_request)
    monkeypatch.setattr(safetensors_conversion, "previous_pr", pull_request)
    monkeypatch.setattr(safetensors_conversion, "spawn_conversion", lambda *_: None)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    yield state
    set_client_factory(_http.default_client_factory)


def on(model):
    return make("llama", steps=1).but(model=model)


def test_pickled_weights_load_from_the_hubs_conversion_and_stay_pinned(hub, tmp_path):
    outcome = train(on("org/pickled"), tmp_path / "run")
    assert outcome.model_revision == CONVERTED
    assert not [path for path in hub.asked if path.endswith(".bin")]
    hub.up = False
    assert score(tmp_path / "run" / "adapter") == outcome.metrics["validation"]


def test_safetensors_come_from_main_and_then_from_the_cache(hub):
    assert models.load_base("org/safe", "generation").revision == MAIN
    hub.up = False
    assert models.commit("org/safe") == MAIN


def test_a_strangers_conversion_is_refused(hub):
    hub.author = "someone"
    with pytest.raises(InputError, match="not the hub's own conversion"):
        models.load_base("org/pickled", "generation")


def test_a_gated_or_missing_model_is_found_with_no_weights_downloaded(hub):
    gated, missing, safe = needs_of([on(f"org/{name}") for name in ("gated", "missing", "safe")])
    assert [type(each) for each in (gated, missing, safe)] == [InputError, InputError, Needs]
    assert "hf auth login" in str(gated)
    assert "not a valid model identifier" in str(missing)
    assert not list(Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/*.safetensors"))
    assert "403 Forbidden" in str(needs_of([on("org/blocked")])[0])
    hub.up = False
    assert needs_of([on("org/other")]) == ["org/other is not here, and the hub cannot be reached"]


def test_the_papers_language_runs_fit_on_80_gb_once_full_fine_tuning_is_sharded(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32}
    LlamaConfig(**shape).save_pretrained(tmp_path)
    chosen = {"lift": ("full", "lift"), "adamss/mathematics": ("lora_pro",)}
    labs = {name: Lab(name, scale="paper", model=str(tmp_path), device="cuda") for name in chosen}
    specs = [labs[name].spec(label) for name, labels in chosen.items() for label in labels]
    (alone,), shared = needs_of(specs[:1]), needs_of(specs, 4)
    assert alone.device > 16 * 6.7e9
    assert all(14e9 < needs.device < 80e9 for needs in shared)
    assert shared[0].host > (4 * 4 + 8) * 6.7e9  # four copies as they load, and Adam's moments


def test_generation_keeps_to_its_budget_of_tokens_with_beams():
    data = {"beams": 4, "max_answer_length": 512, "max_eval": 32}
    spec = make("llama", data=data)
    (task,) = saved.tasks_of(spec)
    learner, cached = saved.learner_for(spec, saved.Problem.of([task])), []

    def generate(input_ids, max_new_tokens, **_):
        cached.append(4 * len(input_ids) * (input_ids.shape[1] + max_new_tokens))
        return SimpleNamespace(sequences=torch.cat([input_ids, input_ids], dim=1))

    learner.model.generate = generate
    learner.predict(learner.encode(task.validation))
    assert TOKENS / 2 < max(cached) <= TOKENS < sum(cached)
