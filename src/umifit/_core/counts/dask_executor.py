"""Running functions of the chunks of a Dask array on the workers of a `dask.distributed` client.

Each task is serial, so the numbers of worker processes and threads decide how many cores are busy.
"""

import copy
import operator
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import batched, chain
from typing import TYPE_CHECKING, Any, cast

from scipy import sparse

from umifit._core.utils.threads import map_in_threads

from .array_types import Matrix, is_dask_array
from .backends import Chunk, DaskChunkReader, TaskGraph

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.typing import Key
    from distributed import Client

_FAN_IN = 4  # the number of summaries that one task adds
_MAX_PENDING_TASKS = 128  # the number of batches whose results `map` waits for at once
# Every cell's exposure goes to the workers with each pass. Dask would warn of that from about 300,000 cells.
_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


@dataclass(frozen=True)
class DaskExecutor:
    """A distributed client, and the Dask array whose chunks its workers read."""

    client: Client
    matrix: DaskArray

    @classmethod
    def from_matrix(cls, matrix: Matrix | None) -> DaskExecutor | None:
        """Return an executor if `matrix` is a Dask array and Dask's scheduler is a distributed client, or else None.

        Inside a worker the result is None too, since a task that waited for other tasks could deadlock.
        """
        if not is_dask_array(matrix) or "distributed" not in sys.modules:
            return None
        import distributed
        from dask.base import get_scheduler

        with suppress(ValueError):  # raised outside a worker
            distributed.get_worker()
            return None
        client = getattr(get_scheduler(), "__self__", None)
        return cls(client, matrix) if isinstance(client, distributed.Client) else None

    @property
    def n_threads(self) -> int:
        """The total number of worker threads, or 1 if no worker has started yet."""
        return max(sum(self.client.nthreads().values()), 1)

    def reduce[Result](self, function: Callable[[list[Chunk]], Result], batches: list[list[Chunk]]) -> Result:
        """Call `function` on each of `batches` on the workers, and return the results added with `+=` in a tree."""
        graph, keys = self._build_graph(function, batches, _make_task_name("summarize"))
        while len(keys) > 1:
            name = _make_task_name("add")
            additions: TaskGraph = {
                (name, index): (_sum_summaries, list(operands))
                for index, operands in enumerate(batched(keys, _FAN_IN, strict=False))
            }
            graph |= additions
            keys = list(additions)
        return self._compute_key(graph, keys[0])

    def map[Result](self, function: Callable[[list[Chunk]], Result], batches: list[list[Chunk]]) -> Iterator[Result]:
        """Yield `function(batch)` for each of `batches`, in order, from the workers, with a bounded look-ahead."""
        graph, keys = self._build_graph(function, batches, _make_task_name("map"))
        n_pending = min(2 * self.n_threads, _MAX_PENDING_TASKS)
        compute = partial(self._compute_key, graph)
        return map_in_threads(compute, keys, n_jobs=n_pending, label="Reading counts", tasks_ahead=1)

    def persist_chunks(
        self,
        function: Callable[[list[Chunk]], sparse.csr_matrix],
        chunks: list[Chunk],
        chunk_sizes: tuple[tuple[int, ...], tuple[int, ...]],
        cells_per_chunk: int | None,
    ) -> DaskArray:
        """Return a Dask array of the matrices `function([chunk])`, persisted on the workers.

        `chunks` is a grid in row-major order, and `chunk_sizes` gives the heights and the widths of the resulting
        matrices. Unless `cells_per_chunk` is None, the array is rechunked to that many cells by all genes.
        """
        import dask.array

        name = _make_task_name("select")
        graph, keys = self._build_graph(function, [[chunk] for chunk in chunks], name)
        _, widths = chunk_sizes
        for index, key in enumerate(keys):
            row, column = divmod(index, len(widths))
            graph[name, row, column] = graph.pop(key)
        array = dask.array.Array(graph, name, chunk_sizes, meta=sparse.csr_matrix((0, 0)))
        if cells_per_chunk is not None:
            array = array.rechunk((cells_per_chunk, -1), method="tasks")
        return self.client.persist(array)

    def map_tasks[Result](self, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call the self-contained `tasks` on the workers, and return their results in order."""
        import dask

        name = _make_task_name("solve")
        graph = {(name, index): (task,) for index, task in enumerate(tasks)}
        with dask.config.set(_LARGE_GRAPH_CONFIG):
            return self.client.get(graph, list(graph))

    def _build_graph(
        self, function: Callable[[list[Chunk]], object], batches: list[list[Chunk]], name: str
    ) -> tuple[TaskGraph, list[Key]]:
        """Return a graph in which the task `(name, i)` computes `function(batches[i])`, and the keys of those tasks.

        A task reads its chunks one by one, so that they are neither transferred nor held together. If a chunk has one
        dependency that is shared or persisted, such as an open array, the scheduler supplies that. If it has several,
        the scheduler computes the whole chunk.
        """
        import dask
        from distributed import futures_of

        with dask.config.set(_LARGE_GRAPH_CONFIG):  # the function and its data are sent once, and not with each task
            function_future = self.client.submit(partial(_return_argument, function), key=_make_task_name("context"))
        readers = map(_get_dask_reader, chain.from_iterable(batches))
        subgraphs = {reader.key: reader.get_subgraph() for reader in readers}
        n_uses = Counter(chain.from_iterable(subgraphs.values()))
        persisted = {future.key: future for future in futures_of(self.matrix)}
        graph: TaskGraph = {}
        for index, batch in enumerate(batches):
            task_chunks = []
            input_keys = []
            for chunk in batch:
                reader = _get_dask_reader(chunk)
                subgraph = subgraphs[reader.key]
                scheduled_keys = [key for key in subgraph if n_uses[key] > 1 or key in persisted]
                if len(scheduled_keys) <= 1:
                    input_keys += scheduled_keys
                else:
                    scheduled_keys = list(subgraph)
                    input_keys.append(reader.key)
                graph |= {key: subgraph.pop(key) for key in scheduled_keys}
                task_chunks.append(replace(chunk, read=replace(reader, graph=subgraph)))
            input_keys = list(dict.fromkeys(input_keys))
            graph[name, index] = partial(_run_batch, task_chunks, input_keys), function_future, input_keys
        graph |= persisted
        graph[function_future.key] = function_future
        return graph, [(name, index) for index in range(len(batches))]

    def _compute_key(self, graph: TaskGraph, key: Key) -> Any:
        """Compute `key` of `graph` on the workers, and wait for its value."""
        from dask.optimization import cull

        subgraph, _ = cull(graph, [key])
        return self.client.get(subgraph, key)


def _make_task_name(step: str) -> str:
    """Return a unique name for Dask tasks, which the dashboard shows as "umifit-<step>"."""
    return f"umifit-{step}-{uuid.uuid4().hex}"


def _get_dask_reader(chunk: Chunk) -> DaskChunkReader:
    """Return the reader of `chunk`, which must be a chunk of a Dask array."""
    return cast("DaskChunkReader", chunk.read)


def _return_argument[Value](value: Value) -> Value:
    """Return `value`. As a task, this stores a value on a worker, and can be rerun if that worker dies."""
    return value


def _run_batch[Result](
    chunks: list[Chunk], input_keys: list[Key], function: Callable[[list[Chunk]], Result], input_values: list[object]
) -> Result:
    """Return `function(chunks)` on a worker, giving their readers the scheduler's `input_values` for `input_keys`."""
    precomputed = dict(zip(input_keys, input_values, strict=True))
    return function([replace(chunk, read=partial(_get_dask_reader(chunk), precomputed)) for chunk in chunks])


def _sum_summaries[Result](summaries: list[Result]) -> Result:
    """Add `summaries` with `+=` without modifying them: Dask reruns a task on the same inputs if a worker dies."""
    return reduce(operator.iadd, summaries[1:], copy.deepcopy(summaries[0]))
