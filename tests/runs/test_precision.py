"""Which precision a run takes, on machines with and without bf16 instructions."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adapterbook import report
from adapterbook.errors import InputError
from adapterbook.runs import machine
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from adapterbook.runs.training import score, train
from adapterbook.runs.training.bf16 import RoundedProducts
from training_specs import make, weights

WITH, WITHOUT = ("avx2", "avx512", "bf16"), ("avx2", "avx512")


@pytest.fixture
def move_to(monkeypatch):
    return lambda offered: monkeypatch.setattr(machine, "instructions", lambda: offered)


def arms(method, seeds):
    return [make("vit", method, steps=1, precision="auto", seed=seed) for seed in seeds]


def precisions(records):
    return [record.spec.precision for record in records]


@pytest.mark.parametrize(("first", "then"), [(WITH, WITHOUT), (WITHOUT, WITH), (WITH, None)])
def test_a_queue_that_moves_keeps_each_seed_in_one_precision(first, then, tmp_path, move_to):
    runner = Runner(Store(folder=tmp_path), Session(workers=0))
    begun, new = ("bf16", "fp32") if first == WITH else ("fp32", "bf16")
    move_to(first)
    (before,) = runner.run(arms("lora", [0]))
    move_to(then)
    runs = {name: runner.run(arms(name, [0, 1])) for name in ("lora", "lift")}
    assert precisions(runs["lora"]) == precisions(runs["lift"]) == [begun, new]
    assert runs["lora"][0] == before
    assert len(runner.store.paths()) == 4
    assert len(report.results(runs)) == 4
    runs["lift"] = runner.run([spec.but(precision=new) for spec in arms("lift", [0, 1])])
    with pytest.raises(InputError, match="precision"):
        report.results(runs)


def test_the_books_precision_comes_before_a_readers_own(tmp_path, move_to):
    move_to(WITH)
    author = Runner(Store(folder=tmp_path / "author"), Session(workers=0))
    published = author.run(arms("lora", [0]))
    move_to(WITHOUT)
    store = Store(folder=tmp_path / "reader", book=tmp_path / "author" / "results")
    reader = Runner(store, Session(workers=0))
    reader.run([spec.but(precision="fp32") for m in ("lora", "dora") for spec in arms(m, [0])])
    assert reader.run(arms("lora", [0])) == published
    assert precisions(reader.run(arms("lift", [0]))) == ["bf16"]


def test_a_queue_runs_seed_by_seed(tmp_path, monkeypatch):
    order = []
    monkeypatch.setattr("adapterbook.runs.runner.run_here", lambda jobs, _: order.extend(jobs))
    specs = [make(steps=steps, seed=seed) for steps in (1, 9) for seed in (1, 0)]
    Runner(Store(folder=tmp_path), Session(workers=0)).attempt(specs, "")
    found = [(job.spec.seed, job.spec.training.steps) for job in order]
    assert found == [(0, 9), (0, 1), (1, 9), (1, 1)]


class Products(TorchDispatchMode):
    """Notes the type of every product that reaches the processor."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(word in op.__name__ for word in ("mm", "mv.", "dot", "convolution", "linear")):
            self.seen.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("model", "method"), [("dinov2", "full"), ("llama", "lift"), ("t5", "pfd"), ("vit", "l2p")]
)
def test_a_processor_without_the_instructions_never_multiplies_in_bf16(
    model, method, tmp_path, move_to
):
    spec, losses = make(model, method, precision="bf16", steps=2, lr=1e-3), []
    for offered in (WITH, WITHOUT):
        move_to(offered)
        with Products() as products:
            outcome = train(spec, tmp_path)
            assert score(tmp_path / "adapter") == outcome.metrics["validation"]
        assert (torch.bfloat16 in products.seen) == (offered == WITH)
        assert outcome.attention == "eager"
        assert not any(value.dtype == torch.bfloat16 for value in weights(tmp_path).values())
        losses.append(outcome.curves["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_a_rounded_product_is_the_exact_one_rounded_once():
    torch.manual_seed(0)
    x, w, up = (torch.randn(48, 48).bfloat16() for _ in range(3))
    x.requires_grad_()
    with RoundedProducts():
        y = x @ w
        y.backward(up)
    for found, exact in (y, x.double() @ w.double()), (x.grad, up.double() @ w.double().T):
        assert found.dtype == torch.bfloat16
        assert (found != exact.bfloat16()).float().mean() < 0.002


def test_fp32_keeps_the_fused_attention(tmp_path, move_to):
    move_to(WITHOUT)
    assert train(make(precision="auto", steps=1), tmp_path).attention == "sdpa"
