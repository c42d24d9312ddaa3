"""The order in which rows are trained on. One integer, the cursor, is all of its state."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from burnish.seeds import derive_seed


class RowOrder:
    """An endless stream of row indices, each row once in every epoch."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size, self._seed, self._shuffle = size, seed, shuffle
        self._epoch = lru_cache(maxsize=1)(self._permutation)

    def __getitem__(self, cursor: int) -> int:
        epoch, offset = divmod(cursor, self._size)
        return int(self._epoch(epoch)[offset]) if self._shuffle else offset

    def left_in_epoch(self, cursor: int) -> int:
        return self._size - cursor % self._size

    def _permutation(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng(derive_seed(self._seed, "order", epoch)).permutation(
            self._size
        )
