import numpy as np
import pytest

from adapterbook.data.loading import load
from adapterbook.errors import InputError


def pixels(rows):
    return np.array([np.asarray(image) for image in rows["image"]], dtype=int)


def test_each_view_has_its_own_classes_and_no_drawing_changes_split():
    cut = {"test": True, "shots": 3, "max_eval": 20}
    plain, inverted, turned = tasks = load("digits/views", tasks=3, **cut)
    assert [len(task.labels) for task in tasks] == [10, 20, 30]
    assert turned.labels[:20] == inverted.labels
    assert set(turned.train["label"]) == set(range(20, 30))
    (digits,) = load("digits", **cut)
    for split in ("train", "validation", "test"):
        ink = pixels(getattr(digits, split))
        assert (pixels(getattr(plain, split)) == ink).all()
        assert abs(255 - pixels(getattr(inverted, split)) - ink).max() <= 1
        assert (pixels(getattr(turned, split))[..., 0] == np.rot90(ink, axes=(1, 2))).all()


def test_tuning_sees_only_the_first_views_and_no_test_rows():
    assert [task.test for task in load("digits/views", tasks=3, first_tasks=2)] == [None, None]
    with pytest.raises(InputError, match="has 3 views"):
        load("digits/views", tasks=4)
