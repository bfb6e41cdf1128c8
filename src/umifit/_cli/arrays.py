"""Chunked access to arrays in memory, in HDF5 or in Zarr."""

import math
from collections.abc import Iterator
from typing import Any

_CHUNK_ENTRY_COUNT = 2**22  # tens of megabytes


def iterate_chunks(array: Any) -> Iterator[slice]:
    """Yield slices of the first axis of `array` that are of bounded size and, on disk, hold whole storage chunks."""
    storage_chunk_length = (getattr(array, "chunks", None) or (1,))[0]
    storage_chunk_entry_count = storage_chunk_length * max(math.prod(array.shape[1:]), 1)
    chunk_length = storage_chunk_length * max(_CHUNK_ENTRY_COUNT // storage_chunk_entry_count, 1)
    for start in range(0, array.shape[0], chunk_length):
        yield slice(start, min(start + chunk_length, array.shape[0]))
