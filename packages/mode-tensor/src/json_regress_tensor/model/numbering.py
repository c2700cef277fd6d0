"""Turning a column of repeated values into small integers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from json_regress_tensor.model.dtypes import Array


class Numbering(dict[Any, int]):
    """Numbers keys from zero as they first appear. Iterating gives the keys in that order.

    >>> Numbering().of(["b", "a", "b"]).tolist()
    [0, 1, 0]
    """

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))

    def of(self, keys: Iterable[Any]) -> Array:
        return np.fromiter(map(self.__getitem__, keys), np.int64)
