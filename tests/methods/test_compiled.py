"""The methods under ``torch.compile``, with a backend that runs each graph as it is."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError

STEPS, GATES = 6, ab.CoTo(group="module")


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()
    counters.clear()


def train(config, kind, coto, compiled):
    """Return the outputs after training, the graphs compiled by each step, and its statistics."""
    torch.manual_seed(0)
    model = get_peft_model(tiny.base(kind, layers=1), config).train()
    hooks = ab.attach(model, optimizer := tiny.adamw(model, eps=1e-3), STEPS, coto=coto)
    call, graphs, stats = torch.compile(model, backend="eager") if compiled else model, [], set()
    for step in range(STEPS):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            call(**tiny.batch(kind, seed=step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        graphs.append(counters["stats"]["unique_graphs"])
        stats.add(str(hooks.stats()))
    return tiny.logits(model, kind), graphs, stats


@pytest.mark.parametrize("method", tiny.FIVE)
def test_it_compiles_once_and_trains_as_it_does_uncompiled(method):
    gates = GATES if method == "coto" else None
    case = tiny.FIVE[method](), "vit" if method == "sd_lora" else "llama", gates
    found, graphs, stats = train(*case, compiled=True)
    assert_close(found, train(*case, compiled=False)[0], atol=1e-4, rtol=1e-4)
    assert graphs == [graphs[0]] * STEPS
    if method in tiny.CONTINUAL:  # routing, and the sample of a head, run between graphs
        assert graphs[0] > 0
    else:
        assert graphs[0] == 1
        assert len(stats) > 2  # it has refreshed, frozen or drawn meanwhile


def test_gates_that_cannot_scale_their_adapter_compile_once_too():
    case = LoraConfig(r=2, use_dora=True), "llama", GATES
    found, graphs, _ = train(*case, compiled=True)
    assert_close(found, train(*case, compiled=False)[0], atol=1e-4, rtol=1e-4)
    assert graphs == [graphs[0]] * STEPS


def test_a_compiled_model_still_refuses_a_step_without_hooks():
    other, *_ = tiny.one_layer(ab.LiftConfig(r=1), dtype=torch.float32)
    other(torch.ones(2, 8))  # whose state must not enter the graph
    model, *_ = tiny.one_layer(ab.LiftConfig(r=1), dtype=torch.float32)
    call, optimizer = torch.compile(model, backend="eager", fullgraph=True), tiny.adamw(model)
    hooks = ab.attach(model, optimizer, STEPS)
    call(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    hooks.remove()
    call(torch.ones(2, 8)).sum().backward()
    with pytest.raises(InputError, match="between optimiser steps"):
        optimizer.step()
