"""Finds the ops that keep a segment from building, so that the rest can stay in TensorRT."""

import bisect
import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from torch.fx import Node

from refcompiler.errors import TensorRTError, warn
from refcompiler.ir import graphs, symbols
from refcompiler.lowering import subgraphs
from refcompiler.options.settings import Settings
from refcompiler.partitioning import outline, partitioner
from refcompiler.runtime.build_pool import BuildPool
from refcompiler.runtime.runtime_cache import RuntimeCache

MAX_TRIALS = 64  # builds in one compilation; a segment that still fails then runs in PyTorch whole


class _OutOfTrials(Exception):
    pass


class FaultFinder:
    """Builds parts of the segments that failed, and pins the ops at fault to PyTorch."""

    def __init__(self, profiles: symbols.Profiles, settings: Settings) -> None:
        self._profiles, self._settings = profiles, settings
        self._trials: dict[Hashable, str | None] = {}  # each part's error
        self._pinned: dict[str, list[Node]] = {}  # by op

    def pin_causes(self, failures: Mapping[Node, str]) -> bool:
        """Given the error of each call to a segment, returns whether any node was pinned."""
        is_pinned = False
        with contextlib.suppress(_OutOfTrials):
            for call, error in failures.items():
                for node, cause in self._causes(call.meta[graphs.GROUP], error):
                    node.meta[graphs.PINNED] = f"it failed to build: {cause}"
                    self._pinned.setdefault(graphs.op_name(node), []).append(node)
                    is_pinned = True
        return is_pinned

    def report(self) -> None:
        for first, *others in self._pinned.values():
            more = f", with {len(others)} more of its kind" if others else ""
            reason = first.meta[graphs.PINNED]
            warn(f"{graphs.describe(first)} runs in PyTorch instead{more}: {reason}")

    def _causes(self, group: Sequence[Node], error: str) -> Iterator[tuple[Node, str]]:
        nodes = partitioner.operations(group)
        self._trials[_key(nodes)] = error
        named = {op for op in map(graphs.op_name, nodes) if op in error or op in self._pinned}
        if found := list(self._failing_alone(nodes, named)):
            yield from found
            return
        *_, last = part = self._narrowed(nodes)
        yield last, str(self._error(part))
        if len(part) == 1:
            nodes.remove(last)
            yield from self._failing_alone(nodes, {graphs.op_name(last)})

    def _failing_alone(self, nodes: list[Node], ops: Collection[str]) -> Iterator[tuple[Node, str]]:
        for node in nodes:
            if graphs.op_name(node) in ops and (error := self._error([node])):
                yield node, error

    def _narrowed(self, nodes: list[Node]) -> list[Node]:
        """A run of nodes that fails, and would not without its last."""
        if len(nodes) == 1:
            return nodes
        middle = len(nodes) // 2
        for half in (nodes[:middle], nodes[middle:]):
            if self._error(half):
                return self._narrowed(half)
        # The fault needs ops of both halves, as a bad fusion does.
        ends = range(len(nodes))
        end = bisect.bisect(ends, False, middle + 1, key=lambda n: bool(self._error(nodes[:n])))
        return nodes[:end]

    def _error(self, nodes: list[Node]) -> str | None:
        if (key := _key(nodes)) not in self._trials:
            if len(self._trials) >= MAX_TRIALS:
                raise _OutOfTrials
            group = [x for n in nodes for x in (n, *filter(graphs.is_getitem, n.users))]
            self._trials[key] = None
            with BuildPool(self._profiles, self._settings, RuntimeCache()) as pool:
                try:
                    pool.submit(outline.alone(group), None)()
                except TensorRTError as error:
                    self._trials[key] = str(error)
        return self._trials[key]


def _key(nodes: list[Node]) -> Hashable:
    """Single nodes that are alike, as in a model's repeated blocks, share one trial."""
    if len(nodes) > 1:
        return tuple(nodes)
    return subgraphs.signature(nodes[0]), *(x.op == "get_attr" for x in nodes[0].all_input_nodes)
