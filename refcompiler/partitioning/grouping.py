"""The two ways to group nodes. The groups never form a cycle, so each can run as a unit.

torch.fx's `CapabilityBasedPartitioner` does the job of `largest_groups`, but too slowly for a large
model. On chains of 300, 1,000 and 3,000 ops it takes 0.08, 2.8 and 45 s of CPU time, where ours
takes 0.004, 0.03 and 0.4 s (torch 2.13, `python -m tools.compare_partitioners 300 1000 3000`).
"""

import heapq
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence

from torch.fx import Node

from refcompiler.ir import graphs, ops

Dependencies = Mapping[Node, Sequence[Node]]

# TensorRT's build time is quadratic in the length of a chain of writes to one tensor. A write
# to one index, or through a mask, is a `where` by now.
MAX_CHAINED_WRITES = 64
_WRITES = ops.family("slice_scatter index_put where")


def dependencies(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """The nodes among `nodes` that must run before each: its operands, and earlier side effects."""
    members = set(nodes)
    found = {node: [n for n in node.all_input_nodes if n in members] for node in nodes}
    # Without example values we cannot tell what an in-place op changes, so no node moves past it.
    barrier: Node | None = None
    since: list[Node] = []
    for node in nodes:
        found[node] += [barrier] if barrier else []
        if "val" not in node.meta and graphs.may_write(node):
            found[node] += since
            barrier, since = node, []
        else:
            since.append(node)
    readers = {node.meta[graphs.SYMBOL]: node for node in nodes if graphs.SYMBOL in node.meta}
    for node in nodes:
        if graphs.COUNTED in node.meta:  # its engine may be passed a count that no operand shows
            counts = graphs.counts_of(node) & readers.keys()
            found[node] += [readers[x] for x in counts if readers[x] < node]
    for earlier, later in itertools.pairwise(filter(graphs.has_effect, nodes)):
        found[later].append(earlier)
    return found


def alternating_runs(waits: Dependencies, accelerated: Container[Node]) -> list[list[Node]]:
    """Take every TensorRT node that is ready to run, then every PyTorch one, and so on."""
    nodes = list(waits)
    followers: dict[Node, list[int]] = {node: [] for node in nodes}
    for index, node in enumerate(nodes):
        for earlier in set(waits[node]):
            followers[earlier].append(index)

    def runs(kind: bool) -> list[list[Node]]:
        pending = [len(set(waits[node])) for node in nodes]
        ready: dict[bool, list[int]] = {True: [], False: []}
        for index, node in enumerate(nodes):
            if not pending[index]:
                ready[node in accelerated].append(index)
        found = []
        while ready[True] or ready[False]:
            run = []
            while ready[kind]:
                run.append(nodes[heapq.heappop(ready[kind])])
                for index in followers[run[-1]]:
                    pending[index] -= 1
                    if not pending[index]:
                        heapq.heappush(ready[nodes[index] in accelerated], index)
            found += [run] if run else []
            kind = not kind
        return found

    def cost(found: list[list[Node]]) -> tuple[int, int]:
        return sum(run[0] in accelerated for run in found), len(found)

    return min(runs(True), runs(False), key=cost)


def cut_long_chains(group: Sequence[Node]) -> list[list[Node]]:
    """Cut a group, which is in running order, wherever a chain of writes grows too long."""
    pieces: list[list[Node]] = [[]]
    piece_of: dict[Node, list[Node]] = {}
    lengths: dict[Node, int] = {}
    for node in group:
        if node.target in _WRITES:
            lengths[node] = max(lengths.get(x, 0) for x in node.all_input_nodes) + 1
            if lengths[node] > MAX_CHAINED_WRITES:
                pieces.append([])
                lengths = {node: 1}
        source = node.all_input_nodes[0] if graphs.is_getitem(node) else node
        piece_of[node] = piece_of.get(source, pieces[-1])
        piece_of[node].append(node)
    return pieces


def cut_by_counts(group: Sequence[Node], waits: Dependencies) -> list[list[Node]]:
    """Cut a group, which is in running order, into pieces whose sizes depend on the same counts.

    A count of 0 keeps an engine from running. That must not affect other work, such as the other
    experts of a mixture. A node with no count goes with one only if it lies between two uses of it.
    """
    if not any(graphs.COUNTED in node.meta for node in group):
        return [list(group)]
    own = {node: frozenset(graphs.counts_of(node)) for node in group}
    above, below = dict(own), dict(own)
    for node in group:
        above[node] = own[node].union(*(above.get(x, ()) for x in node.all_input_nodes))
    for node in reversed(group):
        below[node] = own[node].union(*(below.get(x, ()) for x in node.users))
    keys = {node: own[node] or above[node] & below[node] for node in group}
    pieces = []
    while keys:
        key, piece = next(iter(keys.values())), []
        for node in list(keys):
            is_ready = keys.keys().isdisjoint(waits[node])
            if is_ready and (keys[node] == key or graphs.is_getitem(node)):
                piece.append(node)
                del keys[node]
        pieces.append(piece)
    return pieces


def largest_groups(waits: Dependencies, accelerated: Container[Node]) -> list[list[Node]]:
    """Groups of accelerated nodes, each in turn the largest that closes no cycle.

    Number the TensorRT runs along the graph. A node fits any run from the earliest that its
    operands allow to the latest that its readers allow. The run that most nodes fit takes them
    all, and the search repeats on the nodes before it and on those after it.
    """
    groups = []
    pending = [list(waits)]
    while pending:
        nodes = pending.pop()
        members = set(nodes)
        before = {node: [n for n in waits[node] if n in members] for node in nodes}
        after: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for earlier in before[node]:
                after[earlier].append(node)
        earliest = _depths(nodes, before, accelerated)
        remaining = _depths(reversed(nodes), after, accelerated)
        candidates = [node for node in nodes if node in accelerated]
        if not candidates:
            continue
        last = max(earliest[node] for node in candidates)
        changes = [0] * (last + 2)
        for node in candidates:
            if not graphs.is_getitem(node):
                changes[earliest[node]] += 1
                changes[last - remaining[node] + 1] -= 1
        sizes = list(itertools.accumulate(changes))
        best = max(range(last + 1), key=lambda run: (sizes[run], -abs(2 * run - last)))
        groups.append(_latest_group(after, {n for n in candidates if earliest[n] <= best}))
        members.difference_update(groups[-1])
        later = set(groups[-1])
        for node in nodes:
            if not later.isdisjoint(before[node]):
                later.add(node)
        pending.append([n for n in nodes if n in members and n not in later])
        pending.append([n for n in nodes if n in members and n in later])
    return groups


def _latest_group(readers: Dependencies, eligible: Container[Node]) -> list[Node]:
    """The eligible nodes, without any that feeds the group through a node outside it."""
    group: set[Node] = set()
    blocked: set[Node] = set()
    for node in reversed(list(readers)):
        if not blocked.isdisjoint(readers[node]):
            blocked.add(node)
        elif node in eligible:
            group.add(node)
        elif not group.isdisjoint(readers[node]):
            blocked.add(node)
    # A getitem must be in the same group as the op whose result it picks.
    return [n for n in readers if n in group and (not graphs.is_getitem(n) or n.args[0] in group)]


def _depths(
    nodes: Iterable[Node], waits: Dependencies, accelerated: Container[Node]
) -> dict[Node, int]:
    """How many times the longest path to each node leaves TensorRT."""
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = max(
            (depths[n] + (n in accelerated and node not in accelerated) for n in waits[node]),
            default=0,
        )
    return depths
