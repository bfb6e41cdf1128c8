"""Temporary copies of counts that are cheap to read again: in memory while they are small, or else in a file."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from umifit._core.utils.arrays import Ints
from umifit._core.utils.threads import split_by_cost

from .array_types import CompressedArray
from .backends import Chunk
from .tile import SparseEntries, Tile, compute_coordinates, downcast

_MAX_BYTES_IN_MEMORY = 2**27
_MAX_BUCKETS = 4096  # equal ranges of a partitioned axis; the boundaries of parts add more
_CHUNK_ENTRIES = 2**21  # the number of entries of a partition that are read and sorted at once


class _SpoolFile:
    """An anonymous, append-only temporary file of arrays, which is deleted with the last reference to it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append_array(self, array: np.ndarray) -> _SpooledArray:
        """Write the one-dimensional `array`, and return a handle to read it. All writes must precede all reads."""
        spooled = _SpooledArray(self, self._file.tell(), array.dtype, len(array))
        try:
            self._file.write(array.view(np.uint8).data)
        except OSError as error:
            raise OSError(
                f"Could not write a temporary copy of the counts in {tempfile.gettempdir()} ({error}). It needs up to "
                "16 bytes for each non-zero: start Python with TMPDIR set to a directory with more free space."
            ) from error
        return spooled

    def read_bytes(self, offset: int, n_bytes: int) -> bytes:
        """Return `n_bytes` from `offset` in the file. This is thread-safe."""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(n_bytes)


@dataclass(frozen=True)
class _SpooledArray:
    """A handle to a one-dimensional array in a spool file."""

    spool_file: _SpoolFile
    offset: int  # in bytes
    dtype: np.dtype
    length: int  # in elements

    def read_range(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read the elements from `start` to `stop`, by default all, into a read-only array."""
        if stop is None:
            stop = self.length
        item_size = self.dtype.itemsize
        buffer = self.spool_file.read_bytes(self.offset + start * item_size, (stop - start) * item_size)
        return np.frombuffer(buffer, self.dtype)


def pack_tile(tile: Tile) -> tuple[slice, slice, SparseEntries]:
    """Return the cells, genes and entries of `tile`, in the smallest exact types, for :func:`write_to_spool`."""
    indptr, indices, data, is_csr = tile.to_entries()
    return tile.cells, tile.genes, SparseEntries(indptr, downcast(indices), downcast(data), is_csr)


def write_to_spool(packed_tiles: Iterable[tuple[slice, slice, SparseEntries]], n_genes: int) -> list[Chunk]:
    """Write the `packed_tiles` of a matrix with `n_genes` columns to a new spool, and return a chunk for each."""
    spool_file = _SpoolFile()
    chunks = []
    for cells, genes, (indptr, indices, data, is_csr) in packed_tiles:
        arrays = [spool_file.append_array(array) for array in (indptr, indices, data)]
        has_whole_cells = is_csr and genes == slice(0, n_genes)
        chunks.append(Chunk(cells, genes, len(data), has_whole_cells, partial(_read_entries, arrays, is_csr)))
    return chunks


def _read_entries(arrays: list[_SpooledArray], is_csr: bool) -> SparseEntries:
    """Read a tile's entries from its three spooled `arrays`: `indptr`, `indices` and `data`."""
    indptr, indices, data = (array.read_range() for array in arrays)
    return SparseEntries.from_arrays(indptr, indices, data, is_csr)


@dataclass(frozen=True)
class AxisPartition:
    """An external bucket sort that copies a matrix with its cells, or its genes, grouped into parts.

    The partitioned axis is the major axis of the copy. A bucket is a range of that axis within one part.
    """

    is_csr: bool  # whether cells are partitioned, and not genes
    minor_length: int  # the length of the other axis
    output_index: Ints  # (major,): the index of each cell or gene in the copy
    bucket_index: Ints  # (major,): the bucket of each cell or gene
    bucket_starts: Ints  # (buckets + 1,): the first output index of each bucket, and then the length of the axis
    part_starts: Ints  # (parts + 1,): the first bucket of each part, and then the number of buckets

    @classmethod
    def from_part_indices(cls, part_indices: Ints, minor_length: int, *, is_csr: bool) -> AxisPartition:
        """Plan the partition in which `part_indices` gives the part of each cell if `is_csr`, and else of each gene.

        Every part from 0 to the maximum must occur. The order within a part is preserved.
        """
        major_length = len(part_indices)
        output_index = np.argsort(np.argsort(part_indices, kind="stable"))
        part_boundaries = np.r_[0, np.bincount(part_indices).cumsum()]
        max_bucket_length = -(-major_length // _MAX_BUCKETS)
        bucket_starts = np.union1d(part_boundaries, np.arange(0, major_length, max_bucket_length))
        # NumPy sorts small integer types in linear time.
        bucket_index = downcast(bucket_starts.searchsorted(output_index, side="right") - 1)
        part_starts = np.flatnonzero(np.isin(bucket_starts, part_boundaries))
        return cls(is_csr, minor_length, downcast(output_index), bucket_index, bucket_starts, part_starts)

    def sort_into_buckets(self, tile: Tile) -> tuple[np.ndarray, Ints]:
        """Return the entries of `tile` as records sorted by bucket, and the offsets (buckets + 1,) of the buckets.

        A record has the fields "major" (the output index), "minor" and "count".
        """
        entries = tile.to_entries()
        cells, genes = compute_coordinates(entries)
        major_indices = cells if self.is_csr else genes
        major_slice = tile.cells if self.is_csr else tile.genes
        minor_indices = genes + tile.genes.start if self.is_csr else cells + tile.cells.start
        counts = downcast(entries.data)
        minor_dtype = np.min_scalar_type(self.minor_length)
        fields = [("major", self.output_index.dtype), ("minor", minor_dtype), ("count", counts.dtype)]
        records = np.empty(len(counts), fields)
        records["major"] = self.output_index[major_slice][major_indices]
        records["minor"] = minor_indices
        records["count"] = counts
        buckets = self.bucket_index[major_slice][major_indices]
        offsets = np.r_[0, np.bincount(buckets, minlength=len(self.bucket_starts) - 1).cumsum()]
        return records.take(np.argsort(buckets, kind="stable")), offsets.astype(np.uint32)

    def write_parts(self, sorted_tiles: Iterable[tuple[np.ndarray, Ints]]) -> list[list[Chunk]]:
        """Write the results of :meth:`sort_into_buckets` to a new spool, and return each part's chunks.

        Within each part, the major axis is indexed from 0.
        """
        spool_file = _SpoolFile()
        spooled_tiles = [(spool_file.append_array(records), offsets) for records, offsets in sorted_tiles]
        bucket_sizes = np.diff(sum((offsets for _, offsets in spooled_tiles), np.zeros(len(self.bucket_starts))))
        minor_slice = slice(0, self.minor_length)

        def iter_part_chunks(first_bucket: int, stop_bucket: int) -> Iterator[Chunk]:
            """Yield the chunks of the part that consists of the buckets in `range(first_bucket, stop_bucket)`."""
            sizes = bucket_sizes[first_bucket:stop_bucket]
            for buckets in split_by_cost(sizes, _CHUNK_ENTRIES):
                bucket_range = first_bucket + np.array([buckets.start, buckets.stop])
                major_slice = slice(*(self.bucket_starts[bucket_range] - self.bucket_starts[first_bucket]).tolist())
                cells = major_slice if self.is_csr else minor_slice
                genes = minor_slice if self.is_csr else major_slice
                read = partial(self._read_buckets, spooled_tiles, bucket_range)
                yield Chunk(cells, genes, int(sizes[buckets].sum()), self.is_csr, read)

        return [list(iter_part_chunks(first, stop)) for first, stop in pairwise(self.part_starts)]

    def _read_buckets(self, spooled_tiles: list[tuple[_SpooledArray, Ints]], bucket_range: Ints) -> CompressedArray:
        """Read the buckets in `range(*bucket_range)` from every tile's records, into one matrix of cells × genes."""
        tile_records = [records.read_range(*offsets[bucket_range].tolist()) for records, offsets in spooled_tiles]
        major, minor, counts = (
            np.concatenate([records[field] for records in tile_records]) for field in ("major", "minor", "count")
        )
        start, stop = self.bucket_starts[bucket_range].tolist()
        coordinates = major.astype(np.int32) - start, minor.astype(np.int32)
        matrix = sparse.csr_array((counts, coordinates), shape=(stop - start, self.minor_length))
        return matrix if self.is_csr else matrix.T
