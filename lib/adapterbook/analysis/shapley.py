r"""Share out an adapter's gain among its blocks or modules, as Shapley values.

With :math:`v(S)` the score when only the players in :math:`S` are on, player :math:`i` is worth
:math:`\phi_i = \int_0^1 \mathbb{E}[v(S \cup \{i\}) - v(S)] \, dp`, where :math:`S` holds each other
player with probability :math:`p`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import compress, product
from typing import Literal

import numpy as np
from torch import nn

from adapterbook.analysis import adapters as stock
from adapterbook.errors import InputError
from adapterbook.methods.base import evaluating
from adapterbook.methods.coto import switched_off
from adapterbook.methods.options import Count, Index, check
from adapterbook.methods.targets import block_of

#: Scores a coalition, given as one flag for each player.
Game = Callable[[np.ndarray], float]
Estimate = tuple[np.ndarray, np.ndarray]  # values and their standard errors
_MOST_EXACT = 16


@dataclass(frozen=True)
class ShapleyValues:
    """What :func:`~adapterbook.shapley_values` found, in the units of the score.

    Attributes:
        values: Each player's share, in the model's order. They add up to ``full - empty``.
        errors: Their standard errors, from the sampling of coalitions alone. Zero if exact.
        full: The score with every player on.
        empty: The score with every player off. The adapter's heads are still in use.
    """

    values: dict[str, float]
    errors: dict[str, float]
    full: float
    empty: float


def shapley_values(
    model: nn.Module,
    score: Callable[[], float],
    *,
    players: Literal["block", "module"] = "block",
    method: Literal["permutation", "multilinear", "exact"] = "permutation",
    evaluations: int = 200,
    seed: int = 0,
) -> ShapleyValues:
    """Measure what each part of the active LoRA, DoRA or HiRA adapter adds to a score.

    Args:
        model: A ``PeftModel``. It is left as it is.
        score: Evaluates the model, in eval mode and with some players switched off. Higher should
            be better. It is called once for a coalition, so it should not be random.
        players: All adapted modules of a transformer block together, or each module alone.
        method: ``permutation`` switches the players on in random orders. ``multilinear`` fits all
            values at once to random coalitions, and is more precise for the same budget.
            ``exact`` scores every coalition whatever the budget, for up to 16 players.
        evaluations: The most calls of ``score``. If that covers every coalition, values are exact.
        seed: Seeds the sampling.
    """
    stock.check_model(model)
    check("players", players, Literal["block", "module"])
    check("method", method, Literal["permutation", "multilinear", "exact"])
    check("evaluations", evaluations, Count)
    check("seed", seed, Index)
    if not callable(score):
        raise InputError(f"score must be a function that takes no arguments, not {score!r}.")
    groups: dict[str, list[str]] = {}
    for name, layer in stock.layers_of(model, stock.active_adapter(model)).items():
        own = stock.config_key(name, layer)
        groups.setdefault((block_of(name) or own) if players == "block" else own, []).append(name)

    @cache
    def without(off: tuple[bool, ...]) -> float:
        names = [name for group in compress(groups.values(), off) for name in group]
        with evaluating(model), switched_off(model, names):
            return _number(score())

    def game(on: np.ndarray) -> float:
        return without(tuple(~on))

    count = len(groups)
    if method == "exact" or 2**count <= evaluations:
        values, errors = exact(game, count)
    else:
        estimator = permutation if method == "permutation" else multilinear
        values, errors = estimator(game, count, evaluations, np.random.default_rng(seed))
    return ShapleyValues(
        values=dict(zip(groups, values.tolist(), strict=True)),
        errors=dict(zip(groups, errors.tolist(), strict=True)),
        full=game(np.ones(count, bool)),
        empty=game(np.zeros(count, bool)),
    )


def exact(game: Game, n: int) -> Estimate:
    """Weigh each player's gain in every coalition of the others."""
    if n > _MOST_EXACT:
        raise InputError(
            f"Exact values for {n} players need 2**{n} evaluations. Use method='multilinear'."
        )
    masks = np.array(list(product([False, True], repeat=n)))
    scores = np.array([game(mask) for mask in masks])
    weights = np.array([1 / (n * math.comb(n - 1, size)) for size in range(n)])
    # In this order, the coalitions with a player line up with the same ones without it.
    values = [weights[masks[~on].sum(axis=1)] @ (scores[on] - scores[~on]) for on in masks.T]
    return np.array(values), np.zeros(n)


def permutation(game: Game, n: int, evaluations: int, rng: np.random.Generator) -> Estimate:
    """Average each player's gain over random orders of arrival."""
    _check_budget(evaluations, 2 * n, n)
    gains = []
    for _ in range((evaluations - 2) // (n - 1)):
        place = rng.permutation(n)
        gains.append(np.diff([game(place < size) for size in range(n + 1)])[place])
    return np.mean(gains, axis=0), np.std(gains, axis=0, ddof=1) / math.sqrt(len(gains))


def multilinear(game: Game, n: int, evaluations: int, rng: np.random.Generator) -> Estimate:
    """Compare scores with a player on and off, in coalitions of all sizes that serve all players.

    A uniform p makes all sizes equally likely, so the bins of p are the sizes, and the integral has
    no binning error. In place of a difference of means for each player, one regression takes out
    what the others add. Weighted by 1 / (size (n - size)), its limit is the Shapley value. Each
    coalition is paired with its complement, which cancels all interactions of two players.
    """
    _check_budget(evaluations, 2 * n + 16, n)
    pairs = (evaluations - 2) // 2
    sizes = 1 + ((np.arange(pairs) + rng.random(pairs)) / pairs * (n - 1)).astype(int)
    # What depends on the size alone, such as saturation, says nothing about any one player.
    trend = (2 * sizes[:, None] / n - 1) ** np.array([1, 3, 5])[: (n - 1) // 2]
    root = 1 / np.sqrt(sizes * (n - sizes))
    while True:  # until the coalitions tell all players apart
        masks = np.array([rng.permutation(n) < size for size in sizes])
        design = root[:, None] * np.hstack([masks - sizes[:, None] / n, trend])
        if np.linalg.matrix_rank(design) == design.shape[1] - 1:
            break
    target = root * np.array([game(mask) - game(~mask) for mask in masks]) / 2
    solver = np.linalg.pinv(design, rcond=1e-10)  # its solution has values that add up to zero
    fit = solver @ target
    leverage = np.einsum("ij,ji->i", design, solver)
    noise = (target - design @ fit) ** 2 / np.maximum(1 - leverage, 1e-9)
    mean = (game(np.ones(n, bool)) - game(np.zeros(n, bool))) / n
    return mean + fit[:n], np.sqrt(solver[:n] ** 2 @ noise)


def _check_budget(evaluations: int, least: int, n: int) -> None:
    if evaluations < least:
        raise InputError(
            f"For {n} players, this method needs evaluations={min(least, 2**n)} or more, "
            f"not {evaluations}."
        )


def _number(value: float) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"score must return one finite number, but it returned {value!r}.")
