"""An encoder's result, and the cache that keeps those of frozen encoders."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor


class Encoded(NamedTuple):
    """What an encoder makes of some clouds."""

    features: Tensor  # (points, dim)
    rows: Tensor | None  # of the joined clouds, when only some of their points have features
    offsets: Tensor  # of the features, on the CPU

    def of_rows(self, values: Tensor) -> Tensor:
        """Return, of one value for every point of the clouds, those of the points that have features."""
        return values if self.rows is None else values[self.rows]


class FeatureCache:
    """Keeps the most recently used features. Runs can share one, as keys name both the weights and the points."""

    def __init__(self, gigabytes: float) -> None:
        self.entries: OrderedDict[Hashable, Encoded] = OrderedDict()
        self._free_bytes = gigabytes * 1e9

    def get(self, key: Hashable, encode: Callable[[], Encoded]) -> Encoded:
        if key in self.entries:
            self.entries.move_to_end(key)
            return self.entries[key]
        encoded = self.entries[key] = encode()
        self._free_bytes -= encoded.features.nbytes
        while self._free_bytes < 0 and self.entries:
            self._free_bytes += self.entries.popitem(last=False)[1].features.nbytes
        return encoded
