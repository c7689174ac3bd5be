import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapterbook.errors import InputError
from adapterbook.report import continual


def test_class_incremental_metrics_by_hand():
    scores = [[90], [80, 85], [70, 75, 95]]
    assert continual.fm(scores) == 15
    assert continual.forgetting(scores) == [20, 10]


def test_language_metrics_by_hand():
    scores = [[80], [70, 90], [60, 85, 50]]
    assert continual.fm(scores) == 12.5
    assert continual.bwt(scores) == -12.5
    assert continual.fwt(scores, [80, 88, 52]) == 0
    assert continual.fwt(scores, [77, 87, 47]) == 3


def test_forgetting_counts_from_the_peak_and_is_not_clipped():
    assert continual.forgetting([[50], [70, 40], [60, 45, 0]]) == [10, -5]
    assert continual.fm([[10 * k for k in range(t + 1)] for t in range(25)]) == 0


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 100), min_size=10, max_size=10))
def test_the_forgetting_rate_bounds_backward_transfer(flat):
    scores = [flat[:1], flat[1:3], flat[3:6], flat[6:]]
    assert continual.fm(scores) >= -continual.bwt(scores)


@pytest.mark.parametrize("scores", [[], [[1]], [[1, 2], [3, 4]]])
def test_other_shapes_are_refused(scores):
    with pytest.raises(InputError):
        continual.fm(scores)
