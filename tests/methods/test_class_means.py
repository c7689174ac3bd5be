"""The class means' mathematics, against slow and obvious versions."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from adapterbook.methods import class_means
from adapterbook.methods.class_means import Moments

CLOSE = {"atol": 2e-3, "rtol": 2e-3}


def examples(seed, count=60, classes=4, width=6):
    stream = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    centres = 2 + torch.randn(classes, width, generator=stream)
    return centres[labels] + 0.3 * torch.randn(count, width, generator=stream), labels


@pytest.mark.parametrize("seed", range(3))
def test_joined_moments_are_those_of_all_the_examples(seed):
    features, labels = examples(seed)
    parts = (Moments.of(features[rows], labels[rows], 5) for rows in (slice(3), slice(3, None)))
    joined = Moments.joined(*parts)
    groups = [features[labels == label] for label in range(4)]
    assert joined.counts.tolist() == [15, 15, 15, 15, 0]
    assert_close(joined.means[:4], torch.stack([group.mean(0) for group in groups]))
    assert_close(joined.scatter, sum(14 * group.T.cov() for group in groups), **CLOSE)


@pytest.mark.parametrize("seed", range(3))
def test_an_affine_drift_is_followed_from_other_classes_examples(seed, monkeypatch):
    monkeypatch.setattr(class_means, "_RIDGE", 1e-7)
    (old, labels), (new, _) = examples(seed), examples(seed + 10)
    matrix = torch.eye(6) + 0.2 * torch.randn(6, 6, generator=torch.Generator().manual_seed(seed))
    moved = Moments.of(old, labels, 4).moved(new, new @ matrix + 1)
    assert_close(moved, Moments.of(old @ matrix + 1, labels, 4), **CLOSE)


@pytest.mark.parametrize("seed", range(3))
def test_the_rows_choose_the_nearest_mean_by_the_whitened_cosine(seed):
    moments, (queries, _) = Moments.of(*examples(seed), 4), examples(seed + 10, 200)
    white = torch.linalg.inv(torch.linalg.cholesky(moments.scatter)).T
    cosines = F.normalize(queries @ white) @ F.normalize(moments.means @ white).T
    assert torch.equal((queries @ moments.rows(1e-9).T).argsort(1), cosines.argsort(1))


@pytest.mark.parametrize("count", [4, 8, 60])
def test_any_number_of_examples_will_do_and_an_unseen_class_never_wins(count):
    features, labels = examples(0, count)
    rows = Moments.of(features, labels, 4).padded(1, 1).rows()
    assert torch.equal((features @ rows.T).argmax(1), labels + 1)
    anything = torch.randn(500, 6, generator=torch.Generator().manual_seed(0))
    assert set((anything @ rows.T).argmax(1).tolist()) == {1, 2, 3, 4}
