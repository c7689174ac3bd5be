"""Fitted heads, against slow and obvious versions."""

import pytest
import torch
from torch.testing import assert_close

from adapterbook.runs.training.fitting import Sketch, logistic, ridge


def blobs(rows, seed, classes=4, width=6):
    """Classes with a shape each, far from the origin and at the scale of a head's features."""
    shapes = torch.randn(classes, width + 1, width, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(rows) % classes
    noise = torch.randn(rows, 1, width, generator=torch.Generator().manual_seed(seed))
    return 0.01 * (5 + shapes[labels, 0] + 0.5 * (noise @ shapes[labels, 1:])[:, 0]), labels


def test_a_probe_is_as_good_as_scikit_learns_and_as_confident_as_it_is_right():
    from sklearn.linear_model import LogisticRegression

    (x, labels), (new, truth) = blobs(600, 1), blobs(4000, 2)
    weight, bias = logistic(x, labels, 4, None, True)
    confidence, given = (new @ weight.T + bias).softmax(1).max(1)
    right = float((given == truth).float().mean())
    theirs = LogisticRegression().fit(100 * x - 5, labels).score(100 * new - 5, truth)
    assert right == pytest.approx(theirs, abs=0.01)
    assert float(confidence.mean()) == pytest.approx(right, abs=0.04)
    assert not logistic(x, labels, 4, None, False)[1].any()


def test_a_sketch_in_parts_is_that_of_the_whole_and_stands_in_for_its_rows():
    (x, labels), (new, truth) = blobs(800, 1), blobs(4000, 2)
    first = (labels < 2) & (torch.arange(800) < 300)
    parts = Sketch.of(x[~first], labels[~first], 4, Sketch.of(x[first], labels[first], 2, None))
    assert_close(parts.moments, Sketch.of(x, labels, 4, None).moments)
    assert_close(parts.spreads[1].T @ parts.spreads[1], 199 * x[labels == 1].T.cov())

    def accuracy(*arguments):
        weight, bias = logistic(*arguments, True)
        return float(((new @ weight.T + bias).argmax(1) == truth).float().mean())

    old = labels < 3
    later = accuracy(x[~old], labels[~old], 4, Sketch.of(x[old], labels[old], 3, None))
    assert later == pytest.approx(accuracy(x, labels, 4, None), abs=0.02)


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_finds_a_line(intercept):
    x, _ = blobs(300, 1)
    y = x @ (true := 100.0 * torch.arange(6)) + 7 * intercept
    sketch = Sketch.of(torch.cat([x, y[:, None]], 1), torch.zeros(300).long(), 1, None)
    weight, bias = ridge(sketch, intercept)
    assert_close(x @ weight[0] + bias, y, atol=0.1 * y.std(), rtol=0)
    assert_close(weight[0], true, atol=30, rtol=0)
