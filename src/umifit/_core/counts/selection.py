"""A selection of cells and genes, which turns chunks into validated tiles and is small enough to send to workers.

An index is *selected* if it counts only the selected cells or genes, *stored* if it refers to the matrix that is read,
and *original* if it refers to the user's matrix. The last two differ for a temporary copy.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from umifit._core.utils.arrays import Bools, Ints

from . import backends, validation
from .backends import Chunk
from .tile import SparseEntries, Tile
from .validation import InvalidEntryError


@dataclass(frozen=True)
class AxisSelection:
    """The selected cells or genes of a stored matrix, in stored order. `len` is their number."""

    n_stored: int  # the length of the stored axis
    indices: Ints | None = None  # (selected,): ascending stored indices, or None if all are selected
    original_indices: Ints | None = None  # (stored,): indices in the user's matrix, or None if that is the stored one

    def __len__(self) -> int:
        return self.n_stored if self.indices is None else len(self.indices)

    def apply_mask(self, mask: Bools | None) -> AxisSelection:
        """Return the selection restricted to `mask`, which has an element for each selected index (None for all)."""
        if mask is None or mask.all():
            return self
        return replace(self, indices=np.flatnonzero(mask) if self.indices is None else self.indices[mask])

    def to_materialized(self, selected_indices: Ints | None = None) -> AxisSelection:
        """Return the fully selected axis of a copy that stores only `selected_indices`, by default all of them."""
        if selected_indices is None:
            selected_indices = np.arange(len(self))
        return AxisSelection(len(selected_indices), original_indices=self.to_original_indices(selected_indices))

    def to_selected_slice(self, stored_slice: slice) -> slice:
        """Return the slice of the selected indices that lie within `stored_slice`."""
        if self.indices is None:
            return stored_slice
        return slice(*self.indices.searchsorted([stored_slice.start, stored_slice.stop]).tolist())

    def count_selected(self, stored_slices: Iterable[slice]) -> tuple[int, ...]:
        """Return the number of selected indices in each distinct one of `stored_slices`, in ascending order of slice.

        The distinct slices must be disjoint, each contain a selected index, and together contain all.
        """
        stops = {self.to_selected_slice(stored_slice).stop for stored_slice in stored_slices}
        return tuple(np.diff([0, *sorted(stops)]).tolist())

    def get_mask(self, stored_slice: slice) -> Bools | None:
        """Return the mask of the selected elements of `stored_slice`, or None if all are selected."""
        if self.indices is None:
            return None
        indices = self.indices[self.to_selected_slice(stored_slice)]
        length = stored_slice.stop - stored_slice.start
        if len(indices) == length:
            return None
        mask = np.zeros(length, dtype=bool)
        mask[indices - stored_slice.start] = True
        return mask

    def to_stored_indices(self, selected_indices: Ints) -> Ints:
        """Convert `selected_indices` to indices in the stored matrix."""
        return selected_indices if self.indices is None else self.indices[selected_indices]

    def to_original_indices(self, selected_indices: Ints) -> Ints:
        """Convert `selected_indices` to indices in the user's matrix."""
        stored_indices = self.to_stored_indices(selected_indices)
        return stored_indices if self.original_indices is None else self.original_indices[stored_indices]


@dataclass(frozen=True)
class Selection:
    """The selected cells and genes of a stored matrix."""

    cells: AxisSelection
    genes: AxisSelection
    rejects_missing: bool = False  # whether NaN is an invalid entry

    def apply_masks(self, cell_mask: Bools | None, gene_mask: Bools | None) -> Selection:
        """Return the selection restricted to masks over its selected cells and genes. None keeps a whole axis."""
        return replace(self, cells=self.cells.apply_mask(cell_mask), genes=self.genes.apply_mask(gene_mask))

    def has_overlap(self, chunk: Chunk) -> bool:
        """Return whether `chunk` contains both a selected cell and a selected gene."""
        cells = self.cells.to_selected_slice(chunk.cells)
        genes = self.genes.to_selected_slice(chunk.genes)
        return cells.stop > cells.start and genes.stop > genes.start

    def iter_tiles(self, chunks: Iterable[Chunk]) -> Iterator[Tile]:
        """Read `chunks` one at a time, and yield their selected parts as validated tiles."""
        for chunk in chunks:
            for cells, genes, entries in self.iter_entries(chunk):
                yield self._build_validated_tile(cells, genes, entries)

    def iter_entries(self, chunk: Chunk) -> Iterator[tuple[slice, slice, SparseEntries]]:
        """Read `chunk`, and yield the selected cells, genes and unvalidated entries of each tile-sized part of it."""
        if not self.has_overlap(chunk):
            return
        values = chunk.read()
        if not isinstance(values, SparseEntries):
            subchunks = backends.split_into_chunks(values)
            if len(subchunks) > 1 or not isinstance(values, np.ndarray):
                for subchunk in subchunks:
                    cells = _shift_slice(subchunk.cells, chunk.cells.start)
                    genes = _shift_slice(subchunk.genes, chunk.genes.start)
                    yield from self.iter_entries(replace(subchunk, cells=cells, genes=genes))
                return
        cell_mask = self.cells.get_mask(chunk.cells)
        gene_mask = self.genes.get_mask(chunk.genes)
        if isinstance(values, SparseEntries):
            shape = chunk.cells.stop - chunk.cells.start, chunk.genes.stop - chunk.genes.start
            entries = validation.select_entries(values, shape, cell_mask, gene_mask)
        else:
            entries = validation.compress_dense_chunk(np.asarray(values), cell_mask, gene_mask)
        yield self.cells.to_selected_slice(chunk.cells), self.genes.to_selected_slice(chunk.genes), entries

    def _build_validated_tile(self, cells: slice, genes: slice, entries: SparseEntries) -> Tile:
        """Return the tile of `entries` at `cells` × `genes`, or raise an InvalidEntryError with original indices."""
        try:
            counts, missing = validation.validate_entries(entries)
            if self.rejects_missing and missing is not None:
                raise InvalidEntryError(np.nan, *validation.find_entry_coordinates(missing, 0))
        except InvalidEntryError as error:
            cell = self.cells.to_original_indices(np.array(cells.start + error.cell))
            gene = self.genes.to_original_indices(np.array(genes.start + error.gene))
            raise InvalidEntryError(error.value, int(cell), int(gene)) from None
        return Tile(cells, genes, counts, missing)


def _shift_slice(indices: slice, offset: int) -> slice:
    """Return the slice `indices` with `offset` added to its start and stop."""
    return slice(indices.start + offset, indices.stop + offset)
