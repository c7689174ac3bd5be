"""Which examples each step sees. This depends on the seed, and never on the method or machine."""

import numpy as np
from numpy.random import RandomState

_POOL = 50  # batches sorted together


def plan(lengths: np.ndarray, steps: int, batch_size: int, seed: tuple[int, ...]) -> np.ndarray:
    """Return the rows of every step, shape ``(steps, batch_size)``.

    Each epoch is shuffled and cut into pools. A pool is sorted by length before it is cut into
    batches, which spares most padding, and the batches are shuffled again. The rows that do not
    fill a batch sit that epoch out.
    """
    random = RandomState(seed)
    size = max(len(lengths) // batch_size, 1) * batch_size
    batches: list[np.ndarray] = []
    while len(batches) < steps:
        order = np.resize(random.permutation(len(lengths)), size)
        pool = np.arange(size) // (_POOL * batch_size)
        order = order[np.lexsort((lengths[order], pool))]
        batches.extend(random.permutation(order.reshape(-1, batch_size)))
    return np.array(batches[:steps], dtype=int).reshape(steps, batch_size)
