"""Which weights a language model can least afford to have disturbed."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from adapterbook.errors import InputError
from adapterbook.methods.base import generator, matrix
from adapterbook.methods.lift import low_rank
from adapterbook.methods.targets import find_targets
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.evaluation import evaluate, merged

from .study_forgetting import plain_text

CRITERIA = ("principal", "magnitude", "random")
_FACT = "Madrid is located in the country of", " Spain"


@torch.no_grad()
def perturbation(
    run: Trained,
    shares: Sequence[float],
    noise: float,
    filter_rank: int,
    text: str,
    rows: int,
    length: int,
    draws: int = 1,
    score: bool = False,
) -> dict[str, Any]:
    """Add Gaussian noise of scale ``noise`` to a share of every projection's entries.

    Each of the three criteria has, by share and then by draw, the ``loss`` on plain text and the
    chance of a ``fact``. With ``score``, it also has the run's own score. ``before`` has the same
    with no noise. Within a draw, an entry gets the same noise whichever criterion picks it.
    """
    if not all(0 < share <= 1 for share in shares):
        raise InputError(f"Each share must lie above 0 and be at most 1, unlike in {shares}.")
    bench = run.open()
    learner = bench.learner
    plain = plain_text(learner, text, rows, length)
    tokenizer = learner.encoder.tokenizer
    answer = tokenizer(_FACT[1], add_special_tokens=False)["input_ids"]
    fact = Examples([{"input_ids": tokenizer(_FACT[0])["input_ids"], "answer": answer}])

    def measure() -> dict[str, float]:
        found = {"loss": learner.mean_loss(plain)}
        found["fact"] = math.exp(-len(answer) * learner.mean_loss(fact))
        return found | ({"score": evaluate(learner, bench.exams)[1]} if score else {})

    if learner.model is learner.core:
        raise InputError("The perturbation study takes a frozen model or an adapter, not full.")
    results: dict[str, Any] = {name: [[] for _ in shares] for name in CRITERIA}
    with merged(learner.model):
        before = measure()
        modules = map(learner.core.get_submodule, find_targets(learner.core, ["attention", "mlp"]))
        weights = [matrix(getattr(module, "base_layer", module)) for module in modules]
        originals = [weight.to("cpu", copy=True) for weight in weights]
        for criterion in CRITERIA:
            orders = [_order(weight, criterion, filter_rank, max(shares)) for weight in weights]
            for (at, share), draw in product(enumerate(shares), range(draws)):
                stream = generator(run.spec.seed, "noise", draw)
                for weight, original, order in zip(weights, originals, orders, strict=True):
                    added = noise * torch.randn(original.numel(), generator=stream)
                    drawn = torch.rand(original.numel(), generator=stream) < share
                    places = drawn if order is None else order[: round(share * len(added))]
                    noisy = original.flatten().float().clone()
                    noisy[places] += added[places]
                    weight.copy_(noisy.view(weight.shape))
                results[criterion][at].append(measure())
            for weight, original in zip(weights, originals, strict=True):
                weight.copy_(original)
    spread = torch.stack([original.float().std() for original in originals]).median().item()
    return {"before": before, "spread": spread, **results}


def _order(weight: torch.Tensor, criterion: str, rank: int, share: float) -> torch.Tensor | None:
    """Return the positions that a criterion picks, best first. Chance has no order."""
    if criterion == "random":
        return None
    scores = low_rank(weight.float(), rank) if criterion == "principal" else weight
    return scores.abs().flatten().topk(round(share * weight.numel())).indices.int().cpu()
