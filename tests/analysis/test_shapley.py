"""Shapley values of models, and the estimators on games whose values are known."""

from itertools import permutations

import numpy as np
import pytest

import adapterbook as ab
from adapterbook.analysis.shapley import exact, multilinear, permutation
from adapterbook.methods.bridge import adapted_modules


def saturating(n):
    """Accuracy that levels off, with stronger players at the top."""
    weights = np.random.default_rng(0).gamma(2, size=n) * np.linspace(0.4, 2, n)
    return lambda on: 73 - 28 * np.exp(-3 * (on @ weights) / weights.sum())


def test_exact_values_are_the_mean_gain_over_all_orders():
    game = saturating(5)
    places = map(np.array, permutations(range(5)))
    gains = [[game(place <= at) - game(place < at) for at in place] for place in places]
    np.testing.assert_allclose(exact(game, 5)[0], np.mean(gains, axis=0))


def test_all_methods_find_the_weights_of_an_additive_game():
    weights, rng = np.arange(8.0) - 2, np.random.default_rng(0)

    def game(on):
        return 5 + on @ weights

    for found in (exact(game, 8), permutation(game, 8, 40, rng), multilinear(game, 8, 40, rng)):
        np.testing.assert_allclose(found, [weights, np.zeros(8)], atol=1e-9)


@pytest.mark.parametrize(("estimator", "tolerance"), [(permutation, 0.1), (multilinear, 0.02)])
def test_estimates_converge_on_six_players(estimator, tolerance):
    game = saturating(6)
    values, errors = estimator(game, 6, 20_000, np.random.default_rng(0))
    assert errors.max() < tolerance
    np.testing.assert_array_less(abs(values - exact(game, 6)[0]), 4 * errors)


@pytest.mark.parametrize(("n", "evaluations"), [(12, 100), (36, 120)])
def test_errors_are_calibrated_and_multilinear_is_the_more_precise(n, evaluations):
    # Each term pays when one of its members is on, so they share it equally.
    rng = np.random.default_rng(0)
    members = np.array([rng.permutation(n) < rng.integers(1, 7) for _ in range(5 * n)])
    pay = rng.gamma(2, size=len(members))
    truth = pay / members.sum(axis=1) @ members
    spread = {}
    # With so few orders, the errors of permutation follow a t law with heavy tails.
    for estimator, coverage in [(permutation, 0.65), (multilinear, 0.9)]:
        runs = [estimator(lambda on: pay @ (members @ on), n, evaluations, rng) for _ in range(100)]
        values, errors = np.moveaxis(np.array(runs), 1, 0)
        spread[estimator] = np.sqrt(np.mean((values - truth) ** 2))
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(spread[estimator], rel=0.12)
        assert coverage < np.mean(abs(values - truth) < 2 * errors) < 0.98
    assert spread[multilinear] < 0.8 * spread[permutation]


@pytest.mark.parametrize("kind", ["lora", "dora", "hira"])
def test_blocks_share_the_gain_over_the_base_model(stock, kind):
    model = stock.load(stock.config(kind))
    before = stock.state(model)
    found = ab.shapley_values(model, lambda: stock.logits(model).sum())
    assert stock.state(model) == before
    assert found.errors == {"roberta.encoder.layer.0": 0, "roberta.encoder.layer.1": 0}
    assert found.full == stock.logits(model).sum()
    with model.disable_adapter():
        assert found.empty == stock.logits(model).sum() != found.full
    assert sum(found.values.values()) == pytest.approx(found.full - found.empty)


def test_an_idle_module_is_worth_nothing_and_other_adapters_do_not_play(stock):
    model = stock.load(stock.config(target_modules=["query", "value"]), stock.config())
    idle = "roberta.encoder.layer.1.attention.self.query"
    adapted_modules(model)[idle].lora_B["one"].weight.data.zero_()
    options = {"players": "module", "method": "exact", "evaluations": 1}
    values = ab.shapley_values(model, lambda: stock.logits(model).sum(), **options).values
    assert len(values) == 4
    assert [name for name, value in values.items() if value == 0] == [idle]


@pytest.mark.parametrize("method", ["permutation", "multilinear"])
def test_sampling_is_seeded_within_budget_and_scores_a_coalition_once(stock, method):
    model, calls = stock.load(stock.config()), []

    def score():
        calls.append(float(stock.logits(model).sum()))
        return calls[-1]

    options = {"players": "module", "method": method, "evaluations": 30}
    found = ab.shapley_values(model, score, **options)
    assert 10 < len(set(calls)) == len(calls) <= 30
    assert sum(found.values.values()) == pytest.approx(found.full - found.empty)
    assert found == ab.shapley_values(model, score, **options)
    assert found != ab.shapley_values(model, score, seed=1, **options)
