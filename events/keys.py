"""64-bit keys for ids. Stored windows, saved models and message ids all depend on these functions."""

from collections.abc import Collection

import numpy as np
from xxhash import xxh3_64_intdigest

from nextcell.events.arrays import Ints, compiled

NO_CELL = 0


def keys_of(ids: Collection[str]) -> Ints:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, ids)), np.uint64, len(ids)).view(np.int64)


@compiled
def mix(key: int, value: int) -> int:
    """Fold a value into a key, with the SplitMix64 finaliser."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]
