"""A matrix of counts, however it is stored, as a stream of validated tiles."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import takewhile
from typing import TYPE_CHECKING, NoReturn

import h5py
import numpy as np
from scipy import sparse

from umifit._core.utils.arrays import Bools, Floats, Ints, group_indices_by_label
from umifit._core.utils.threads import map_in_threads, split_by_cost, split_by_equal_cost

from . import backends, spool
from .array_types import CompressedArray, Matrix, is_dask_array, is_in_memory
from .backends import Chunk
from .dask_executor import DaskExecutor
from .selection import AxisSelection, Selection
from .subset_cache import SubsetCache
from .tile import Tile, assemble_tiles, downcast
from .validation import InvalidEntryError

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

_ENTRIES_PER_TABLE_ELEMENT = 16  # a batch reads this many times the size of its summary, so adding summaries is cheap
_MIN_TILES_PER_BATCH = 4
_TILES_PER_DASK_TASK = 32  # the Dask scheduler takes some milliseconds for each task
# Partitioning into a temporary copy costs about as much as this many passes over memory, or over a file.
_MEMORY_PASSES_PER_COPY = 16
_FILE_PASSES_PER_COPY = 3


@dataclass(frozen=True)
class Counts:
    """Read-only counts, cells × genes, that are read tile by tile in threads or by Dask workers.

    A function of tiles may run in another process, so it must return its results and must not refer to a `Counts`.
    """

    _chunks: list[Chunk]  # of the stored matrix, in storage order
    _selection: Selection
    n_jobs: int | None
    _matrix: Matrix | None  # the source of the chunks; None for a temporary copy in this process
    _make_invalid_error: Callable[[InvalidEntryError], Exception] | None
    _file: h5py.File | None = None  # checked for truncation after each pass
    _make_missing_error: Callable[[int, int], Exception] | None = None
    _subset_cache: SubsetCache | None = None  # filled by the next `reduce`
    _is_materialized: bool = False  # whether the chunks are those of a temporary copy

    @classmethod
    def from_matrix(
        cls,
        matrix: object,
        *,
        n_jobs: int | None = None,
        make_invalid_error: Callable[[InvalidEntryError], Exception] | None = None,
        file: h5py.File | None = None,
    ) -> Counts:
        """Wrap a NumPy, SciPy, Dask, HDF5 or Zarr `matrix` without reading it. Raise a TypeError for other objects.

        Passes use `n_jobs` threads. `make_invalid_error` converts the error for an invalid entry into the one that the
        user should see. `file` is the open HDF5 file that `matrix` is read from, if any.
        """
        backends.validate_file_size(file)
        stored = backends.validate_matrix(backends.unwrap_array(matrix))
        selection = Selection(AxisSelection(stored.shape[0]), AxisSelection(stored.shape[1]))
        return cls(backends.split_into_chunks(stored), selection, n_jobs, stored, make_invalid_error, file)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Counts cannot be sent to another process, so a function of tiles must not refer to them.")

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of selected cells and genes."""
        return len(self._selection.cells), len(self._selection.genes)

    @property
    def executor(self) -> DaskExecutor | None:
        """The executor whose Dask workers read these counts, or None if threads of this process do."""
        return DaskExecutor.from_matrix(self._matrix)

    @property
    def is_lazy(self) -> bool:
        """Whether the matrix is a Dask array."""
        return is_dask_array(self._matrix)

    @property
    def is_in_memory(self) -> bool:
        """Whether the matrix is a NumPy array or a SciPy sparse matrix."""
        return is_in_memory(self._matrix)

    def select(self, *, cells: Bools | None = None, genes: Bools | None = None) -> Counts:
        """Return the counts under the masks `cells` and `genes` (None for all), indexed from 0. Nothing is read."""
        return replace(self, _selection=self._selection.apply_masks(cells, genes))

    def with_subset_cache(self, cells: Bools, genes: Bools) -> tuple[Counts, Callable[[], Counts]]:
        """Return these counts, set to cache a small subset in their next :meth:`reduce`, and a getter of that subset.

        The masks `cells` and `genes` define the subset. The getter returns the cached copy, which saves a pass, or a
        plain selection if there is none. Counts in memory are not cached.
        """
        subset_selection = Selection(AxisSelection(len(cells)), AxisSelection(len(genes))).apply_masks(cells, genes)
        cache = SubsetCache(self._selection, subset_selection)
        subset = self.select(cells=cells, genes=genes)

        def get_subset() -> Counts:
            """Return the subset, from the cache if a pass has filled it."""
            if cache.tiles is None:
                return subset
            n_cells, n_genes = subset.shape
            matrix = assemble_tiles(cache.tiles, slice(0, n_cells), slice(0, n_genes))
            return Counts.from_matrix(matrix, n_jobs=self.n_jobs)

        caching_counts = self if self.is_in_memory else replace(self, _subset_cache=cache)
        return caching_counts, get_subset

    def reject_missing(self, make_error: Callable[[int, int], Exception]) -> Counts:
        """Return counts in which reading a NaN raises `make_error(cell, gene)`, with indices in the original matrix."""
        return replace(self, _selection=replace(self._selection, rejects_missing=True), _make_missing_error=make_error)

    def reduce[Result](self, summarize: Callable[[Iterable[Tile]], Result], *, table_size: int) -> Result:
        """Call `summarize` on each batch of tiles in parallel, and return the sum of the results under `+=`.

        `table_size` is the approximate number of elements in one result; larger results get longer batches. Batches
        depend only on the data and are added in order, so the result is bit-identical for any number of threads.
        """
        cache = self._subset_cache
        if cache is not None and cache.source_selection is self._selection and cache.tiles is None:
            uncached = replace(self, _subset_cache=None)
            result, cache.tiles = uncached.reduce(cache.wrap_summarizer(summarize), table_size=table_size)
            return result
        if (executor := self.executor) is None:
            return reduce(operator.iadd, self.map_batches(summarize, table_size=table_size))
        with self._translate_read_errors():
            batches = self._split_into_batches(table_size, executor)
            return executor.reduce(partial(_apply_to_tiles, summarize, self._selection), batches)

    def map_batches[Result](
        self, function: Callable[[Iterable[Tile]], Result], *, table_size: int = 0
    ) -> Iterator[Result]:
        """Yield `function(tiles)` for each batch of tiles, in storage order. `table_size` is as in :meth:`reduce`."""
        return self._map_chunk_batches(partial(_apply_to_tiles, function, self._selection), table_size)

    def map[Result](self, function: Callable[[Tile], Result]) -> Iterator[Result]:
        """Yield `function(tile)` for each tile, computed in parallel, in storage order."""
        for results in self.map_batches(lambda tiles: [function(tile) for tile in tiles]):
            yield from results

    def map_cell_tiles[Result](self, function: Callable[[Tile], Result]) -> Iterator[Result]:
        """Yield `function(tile)` for CSR tiles that span all genes, in the order of the cells."""
        return self.to_cell_major().map(function)

    def map_to_dense(self, function: Callable[[Counts, slice, slice], Floats]) -> Floats | DaskArray:
        """Return a float32 array with the shape of the stored matrix, which is lazy if that is a Dask array.

        `function(counts, cells, genes)` returns the rectangle `cells` × `genes` of the result, given the selected
        `counts` within it. It is called for each chunk of a Dask array, and once for any other matrix.
        """
        selection = self._selection
        if not is_dask_array(self._matrix):
            return function(self, slice(0, selection.cells.n_stored), slice(0, selection.genes.n_stored))

        def compute_chunk(chunk: object, cells: slice, genes: slice) -> Floats:
            """Call `function` with the selected counts of the `chunk` at `cells` × `genes`."""
            counts = Counts.from_matrix(chunk, n_jobs=1)
            selected = counts.select(cells=selection.cells.get_mask(cells), genes=selection.genes.get_mask(genes))
            return function(selected, cells, genes)

        return backends.map_dask_chunks(compute_chunk, self._matrix)

    def map_tasks[Result](self, tasks: Sequence[Callable[[], Result]], label: str) -> Iterable[Result]:
        """Call the self-contained `tasks` in parallel, and return their results in order.

        They run on the Dask workers that read these counts, or else in threads with a progress bar named `label`.
        """
        if (executor := self.executor) is not None:
            return executor.map_tasks(tasks)
        return map_in_threads(operator.call, tasks, n_jobs=self.n_jobs, label=label)

    def to_cell_major(self) -> Counts:
        """Return counts whose tiles are CSR and span all genes. Other layouts are read now, into a temporary copy."""
        if all(chunk.is_csr for chunk in self._chunks):
            return self
        if (executor := self.executor) is not None:
            return self._persist_on_workers(executor, is_csr=True)
        (counts,) = self._partition_axis(np.zeros(self.shape[0], dtype=np.int64), is_csr=True)
        return counts

    def materialize(self) -> Counts:
        """Return counts that are cheap to read repeatedly. A file or Dask array is read now, into a compact copy."""
        if self._is_materialized or self.is_in_memory:
            return self
        if (executor := self.executor) is not None:
            return self._persist_on_workers(executor, is_csr=False)
        return self._with_materialized_chunks(spool.write_to_spool(self.map(spool.pack_tile), self.shape[1]))

    def split_cells(self, part_indices: Ints) -> list[Counts]:
        """Return the counts of each part of the cells, such that reading all parts costs only a few passes.

        `part_indices` gives each cell's part, and must contain every integer from 0 to its maximum. A few parts are
        plain selections; many are copied.
        """
        n_parts = int(part_indices.max()) + 1
        is_cheap_to_read = self._is_materialized or self.is_in_memory
        passes_per_copy = _MEMORY_PASSES_PER_COPY if is_cheap_to_read else _FILE_PASSES_PER_COPY
        if n_parts <= passes_per_copy:
            source = self
        elif self.executor is None:
            return self.split_cells_locally(part_indices)
        else:
            source = self.materialize()
        return [source.select(cells=part_indices == part) for part in range(n_parts)]

    def split_cells_locally(self, part_indices: Ints) -> list[Counts]:
        """Return the counts of each part of the cells, from one pass, readable in this process without Dask workers.

        `part_indices` gives each cell's part, and must contain every integer from 0 to its maximum.
        """
        read_cells = backends.get_cell_reader(self._matrix)
        if read_cells is None:
            return self._partition_axis(part_indices, is_csr=True)
        cell_selection = self._selection.cells
        gene_selection = self._selection.genes
        all_genes = slice(0, gene_selection.n_stored)
        entries_per_cell = sum(chunk.n_entries for chunk in self._chunks) // cell_selection.n_stored
        parts = []
        for cell_indices in group_indices_by_label(part_indices):
            rows = cell_selection.to_stored_indices(cell_indices)
            chunks = []
            for cells in split_by_cost(np.full(len(rows), entries_per_cell), backends.TILE_ENTRIES):
                n_entries = entries_per_cell * (cells.stop - cells.start)
                chunks.append(Chunk(cells, all_genes, n_entries, is_csr=True, read=partial(read_cells, rows[cells])))
            part_cells = cell_selection.to_materialized(cell_indices)
            parts.append(self._with_materialized_chunks(chunks, part_cells, gene_selection))
        return parts

    def split_genes(self, gene_slices: Sequence[slice]) -> list[Counts]:
        """Return the counts of each of `gene_slices`, copied in one pass into CSC tiles that span all cells.

        The slices must be consecutive and cover all genes.
        """
        sizes = [genes.stop - genes.start for genes in gene_slices]
        return self._partition_axis(np.repeat(np.arange(len(gene_slices)), sizes), is_csr=False)

    def to_sparse(self, *, is_csr: bool = True) -> CompressedArray:
        """Read a small selection into a float64 array, CSR if `is_csr` and else CSC, with missing entries as NaN."""
        n_cells, n_genes = self.shape
        return assemble_tiles(self.map(lambda tile: tile), slice(0, n_cells), slice(0, n_genes), is_csr=is_csr)

    def read_unvalidated_values(self) -> Floats:
        """Return the selected non-zero values as a flat array, without validation, to describe a few invalid cells."""
        selection = self._selection

        def read_values(chunks: Iterable[Chunk]) -> list[Floats]:
            """Return the selected values of each tile of `chunks`."""
            return [entries.data for chunk in chunks for _, _, entries in selection.iter_entries(chunk)]

        batches = self._map_chunk_batches(read_values, table_size=0)
        return np.concatenate([values for batch in batches for values in batch])

    def _get_selected_chunks(self) -> list[Chunk]:
        """Return the chunks that contain both a selected cell and a selected gene."""
        return [chunk for chunk in self._chunks if self._selection.has_overlap(chunk)]

    def _split_into_batches(self, table_size: int, executor: DaskExecutor | None) -> list[list[Chunk]]:
        """Group the selected chunks into at least one batch, sized for results of `table_size` elements."""
        chunks = self._get_selected_chunks()
        n_entries = np.array([chunk.n_entries for chunk in chunks], dtype=np.float64)
        budget: float = max(_ENTRIES_PER_TABLE_ELEMENT * table_size, _MIN_TILES_PER_BATCH * backends.TILE_ENTRIES)
        if executor is not None:  # longer batches, but at least two for each worker thread
            budget = max(budget, _TILES_PER_DASK_TASK * backends.TILE_ENTRIES)
            budget = min(budget, n_entries.sum() / (2 * executor.n_threads))
        return [chunks[batch] for batch in split_by_equal_cost(n_entries, max(budget, 1))] or [[]]

    def _map_chunk_batches[Result](
        self, function: Callable[[Iterable[Chunk]], Result], table_size: int
    ) -> Iterator[Result]:
        """Yield `function(chunks)` for each batch of unread chunks, in order, from Dask workers or from threads."""
        executor = self.executor
        stop_event = threading.Event()

        def run_until_stopped(batch: list[Chunk]) -> Result:
            """Call `function` on `batch`, which ends early after an interrupt or another batch's error."""
            return function(takewhile(lambda _: not stop_event.is_set(), batch))

        with self._translate_read_errors():
            batches = self._split_into_batches(table_size, executor)
            if executor is not None:
                yield from executor.map(function, batches)
            else:
                yield from map_in_threads(
                    run_until_stopped,
                    batches,
                    n_jobs=self.n_jobs,
                    label="Reading counts",
                    tasks_ahead=2,
                    stop_event=stop_event,
                )

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        """Replace an InvalidEntryError in a pass with the user-facing error, and afterward check for truncation."""
        try:
            yield
        except InvalidEntryError as error:
            if np.isnan(error.value) and self._make_missing_error is not None:
                raise self._make_missing_error(error.cell, error.gene) from None
            if self._make_invalid_error is None:
                raise
            raise self._make_invalid_error(error) from None
        backends.validate_file_size(self._file)

    def _with_materialized_chunks(
        self, chunks: list[Chunk], cells: AxisSelection | None = None, genes: AxisSelection | None = None
    ) -> Counts:
        """Return counts over the `chunks` of a copy, whose axes `cells` and `genes` default to the selected ones."""
        cells = self._selection.cells.to_materialized() if cells is None else cells
        genes = self._selection.genes.to_materialized() if genes is None else genes
        selection = replace(self._selection, cells=cells, genes=genes)
        return replace(self, _chunks=chunks, _selection=selection, _matrix=None, _is_materialized=True)

    def _partition_axis(self, part_indices: Ints, *, is_csr: bool) -> list[Counts]:
        """Copy the counts to a spool in one pass, and return those of each part.

        `part_indices` gives the part of each cell if `is_csr`, and else of each gene. Tiles span the other axis.
        """
        major = self._selection.cells if is_csr else self._selection.genes
        minor = self._selection.genes if is_csr else self._selection.cells
        partition = spool.AxisPartition.from_part_indices(part_indices, len(minor), is_csr=is_csr)
        chunks_by_part = partition.write_parts(self.map(partition.sort_into_buckets))
        copied_minor = minor.to_materialized()
        parts = []
        for chunks, indices in zip(chunks_by_part, group_indices_by_label(part_indices), strict=True):
            copied_major = major.to_materialized(indices)
            axes = (copied_major, copied_minor) if is_csr else (copied_minor, copied_major)
            parts.append(self._with_materialized_chunks(chunks, *axes))
        return parts

    def _persist_on_workers(self, executor: DaskExecutor, *, is_csr: bool) -> Counts:
        """Return a compact copy of the selected counts on the Dask workers, rechunked to span all genes if `is_csr`."""
        selection = self._selection
        chunks = self._get_selected_chunks()

        def copy_chunk(batch: list[Chunk]) -> sparse.csr_matrix:
            """Return the selected part of the one chunk in `batch`, with values of the smallest type."""
            cells = selection.cells.to_selected_slice(batch[0].cells)
            genes = selection.genes.to_selected_slice(batch[0].genes)
            matrix = assemble_tiles(selection.iter_tiles(batch), cells, genes)
            return sparse.csr_matrix((downcast(matrix.data), matrix.indices, matrix.indptr), matrix.shape)

        chunk_sizes = (
            selection.cells.count_selected(chunk.cells for chunk in chunks),
            selection.genes.count_selected(chunk.genes for chunk in chunks),
        )
        cells_per_chunk = max(_TILES_PER_DASK_TASK * backends.TILE_ENTRIES // self.shape[1], 1)
        matrix = executor.persist_chunks(copy_chunk, chunks, chunk_sizes, cells_per_chunk if is_csr else None)
        return replace(self._with_materialized_chunks(backends.split_into_chunks(matrix)), _matrix=matrix)


def _apply_to_tiles[Result](
    function: Callable[[Iterable[Tile]], Result], selection: Selection, chunks: Iterable[Chunk]
) -> Result:
    """Return `function(tiles)`, where the tiles are the `selection` of `chunks`, read as they are consumed."""
    return function(selection.iter_tiles(chunks))
