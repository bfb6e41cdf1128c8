"""A small subset of a matrix, copied during a pass that has another purpose."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from .accumulators import AccumulatorTuple
from .backends import Chunk
from .selection import Selection
from .tile import Tile


@dataclass
class SubsetCache:
    """The definition of a subset of some counts, and its tiles once a pass has copied them."""

    source_selection: Selection  # only a pass over exactly this selection fills the cache
    subset_selection: Selection  # within the cells and genes of `source_selection`
    tiles: list[Tile] | None = None

    def wrap_summarizer(
        self, summarize: Callable[[Iterable[Tile]], object]
    ) -> Callable[[Iterable[Tile]], AccumulatorTuple]:
        """Return a function of tiles that returns both `summarize(tiles)` and the list of the subset's tiles."""
        return partial(_summarize_and_copy_subset, summarize, self.subset_selection)


def _summarize_and_copy_subset(
    summarize: Callable[[Iterable[Tile]], object], subset: Selection, tiles: Iterable[Tile]
) -> AccumulatorTuple:
    """Return `summarize(tiles)` and the list of the parts of `tiles` in `subset`, from one iteration over `tiles`."""
    subset_tiles: list[Tile] = []

    def iter_and_copy_tiles() -> Iterator[Tile]:
        """Yield each of `tiles`, after appending its part of the subset to `subset_tiles`."""
        for tile in tiles:
            chunk = Chunk(tile.cells, tile.genes, n_entries=0, is_csr=tile.counts.is_csr, read=tile.to_entries)
            subset_tiles.extend(subset.iter_tiles([chunk]))
            yield tile

    return AccumulatorTuple((summarize(iter_and_copy_tiles()), subset_tiles))
