"""Detecting absent chunks of a sparse matrix in a Zarr store, which Zarr reads as zeros without an error.

Zarr does not write a chunk of zeros, so its own `read_missing_chunks=False` rejects valid stores. Here an absent
chunk is an error only where a well-formed sparse matrix could not hold zeros.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import cast

import h5py
import numpy as np
import zarr

from .array_types import SparseDataset


def get_component(dataset: SparseDataset, name: str) -> h5py.Dataset | zarr.Array:
    """Return the on-disk array `name` of `dataset`: "data", "indices" or "indptr"."""
    return cast("h5py.Dataset | zarr.Array", dataset.group[name])


def validate_chunks(dataset: SparseDataset) -> None:
    """Raise an OSError if the Zarr group of `dataset` lacks a chunk of `data`, `indices` or `indptr`."""
    group = dataset.group
    if not isinstance(group, zarr.Group):
        return
    for name in ("indptr", "indices", "data"):
        for span in _find_absent_spans(get_component(dataset, name)):
            if not _can_be_zero(dataset, name, span):
                hint = " If it is complete, it stores explicit zeros: call X.eliminate_zeros() before writing it."
                raise OSError(
                    f"The Zarr store lacks the chunk of {group.path}/{name} that holds entries {span.start:,} to "
                    f"{span.stop - 1:,}, so it is truncated or partly copied. Copy or write it again."
                    + (hint if name == "data" else "")
                )


def find_sparse_datasets(tasks: Iterable[object]) -> list[SparseDataset]:
    """Return the on-disk sparse matrices that the tasks of a Dask graph read, each once."""
    from dask.task_spec import DataNode, Task

    datasets: dict[int, SparseDataset] = {}
    pending = list(tasks)
    while pending:
        node = pending.pop()
        if isinstance(node, SparseDataset):
            datasets[id(node)] = node
        elif isinstance(node, DataNode):
            pending.append(node.value)
        elif isinstance(node, Task | partial):
            pending += [node.func, *node.args]
    return list(datasets.values())


def _find_absent_spans(array: zarr.Array) -> Iterator[slice]:
    """Yield the index ranges of the shards, or unsharded chunks, that read as zeros. A complete array is not read."""
    (length,) = array.shape
    (shard_length,) = array.shards or array.chunks
    n_stored_shards = array.nchunks_initialized // (shard_length // array.chunks[0])
    if n_stored_shards < math.ceil(length / shard_length):
        for start in range(0, length, shard_length):
            span = slice(start, min(start + shard_length, length))
            if not np.asarray(array[span]).any():
                yield span


def _can_be_zero(dataset: SparseDataset, name: str, span: slice) -> bool:
    """Return whether a matrix without duplicates or stored zeros can have zeros in `span` of the array `name`."""
    indptr = np.asarray(get_component(dataset, "indptr")[:])
    if name == "indptr":  # the first rows of a CSR matrix may be empty
        n_minor = dataset.shape[1 if dataset.format == "csr" else 0]
        lengths = np.diff(indptr)
        n_entries = get_component(dataset, "data").shape[0]
        return bool(indptr[-1] == n_entries and ((lengths >= 0) & (lengths <= n_minor)).all())
    if name == "indices":  # index 0 occurs at most once in a row
        return bool(np.all(np.diff(np.clip(indptr, span.start, span.stop)) <= 1))
    return False
