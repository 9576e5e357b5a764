import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite


class RotaryEmbedding(Converter):
    """ONNX Runtime's RotaryEmbedding and MRotaryEmbedding, as lookups and arithmetic."""

    ops = "com.microsoft::MRotaryEmbedding", "com.microsoft::RotaryEmbedding"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        for name, usual in ("is_packed_batching", 0), ("scale", 1):
            if node.attrs.get(name, usual) != usual:
                raise Decline(f"it does not cover {name}")
        x, positions, *caches = node.inputs
        by_head, width = graph.rank(x) == 4, graph.fixed(x, -1)
        turned = node.attrs.get("rotary_embedding_dim") or 2 * graph.fixed(caches[0], 1)
        if turned != 2 * graph.fixed(caches[0], 1):
            raise Decline("it does not cover a cache that is wider than the rotated part")
        depth = width if by_head else width // (node.attrs.get("num_heads") or width // turned)
        if graph.rank(positions) < 2:
            # One offset, for every sequence.
            steps = graph.op("Range", 0, graph.size(x, 2 if by_head else 1), 1)
            positions = graph.op("Unsqueeze", graph.op("Add", steps, positions), [0])
        angles = (graph.op("Gather", cache, positions) for cache in caches)
        if node.op == "MRotaryEmbedding":
            angles = (_by_section(graph, each, node, turned // 2) for each in angles)
        cos, sin = (graph.op("Unsqueeze", each, [1 if by_head else 2]) for each in angles)
        heads = x if by_head else graph.op("Reshape", x, [0, 0, width // depth, depth])
        y = rotated(graph, heads, cos, sin, turned, depth, node.attrs.get("interleaved") == 1)
        return y if by_head else graph.op("Reshape", y, [0, 0, width])


def _by_section(graph: Rewrite, angles: gs.Tensor, node: gs.Node, width: int) -> gs.Tensor:
    """The first axis of `angles` is for time, height and width. Each column takes one of those."""
    sections, layout = node.attrs["mrope_section"], node.attrs.get("mrope_layout", 0)
    if len(sections) != 3 or sum(sections) != width or layout not in (0, 1):
        raise Decline("it covers three sections that fill the table, in a row or interleaved")
    streams = np.repeat(range(3), sections) if layout == 0 else np.zeros(width, int)
    for stream in (1, 2) if layout == 1 else ():
        streams[stream : 3 * sections[stream] : 3] = stream
    y = graph.op("Gather", angles, 0)
    for stream in 1, 2:
        y = graph.op("Where", streams == stream, graph.op("Gather", angles, stream), y)
    return y


def rotated(
    graph: Rewrite,
    heads: gs.Tensor,
    cos: gs.Tensor,
    sin: gs.Tensor,
    turned: int,
    depth: int,
    interleaved: bool,
) -> gs.Tensor:
    """`heads` has four axes. The first `turned` of the last one's `depth` entries turn in pairs."""

    def columns(start: int, end: int, step: int = 1) -> gs.Tensor:
        return graph.op("Slice", heads, [start], [end], [-1], [step])

    if interleaved:
        first, second = columns(0, turned, 2), columns(1, turned, 2)
    else:
        first, second = columns(0, turned // 2), columns(turned // 2, turned)
    # Given a Sub here, OpenVINO 2026.5 makes its RoPE op of all this, with wrong results.
    minus_sin = graph.op("Neg", sin)
    parts = [
        graph.op("Add", graph.op("Mul", first, cos), graph.op("Mul", second, minus_sin)),
        graph.op("Add", graph.op("Mul", second, cos), graph.op("Mul", first, sin)),
    ]
    if interleaved:
        pairs = graph.op("Concat", *(graph.op("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [graph.op("Reshape", pairs, [0, 0, 0, turned])]
    return graph.op("Concat", *parts, *([columns(turned, depth)] if turned < depth else []), axis=3)
