"""Sorts nodes so that each comes after those that it reads from."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from trtsub.errors import ModelError, listing
from trtsub.ir.index import (
    Node,
    live_nodes,
)


def ordered(nodes: Sequence[Node]) -> list[Node]:
    """The nodes in a topological order, as close to the file's order as possible."""
    nodes = [n.with_bodies(lambda b: live_nodes(ordered(b.nodes), b.outputs)) for n in nodes]
    writer = {name: index for index, node in enumerate(nodes) for name in node.writes}
    followers = defaultdict(list)
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in writer:
                followers[writer[name]].append(index)
                waiting[index] += 1
    ready = [index for index, count in enumerate(waiting) if not count]
    found = []
    while ready:
        index = heapq.heappop(ready)
        found.append(nodes[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(found) < len(nodes):
        stuck = (f"'{node.name}'" for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"The graph has a cycle. These nodes wait on it: {listing(stuck, 5)}.")
    return found
