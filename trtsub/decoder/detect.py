"""Finds a decoder's caches in its graph, and what each dimension of its inputs counts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trtsub.analysis.lookups import table_lengths
from trtsub.bundle.manifest import Axis, DecoderEntry, Length
from trtsub.decoder.inputs import find_states, from_the_encoder, token_input
from trtsub.errors import OptionError
from trtsub.ir.index import Graph, Node
from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.dimensions import Dimensions, MinOptMax
from trtsub.shapes.symbolic.expressions import Size, unknown
from trtsub.shapes.symbolic.shapes import SymbolicShapes

GROUP_QUERY = "com.microsoft::GroupQueryAttention"
# For each op that extends a cache itself: the position of its keys' input. The values come next.
_KEYS_INPUT = {"Attention": 4, "com.microsoft::MultiHeadAttention": 6, GROUP_QUERY: 3}
_OF_A_CACHE = re.compile("(?i)past|key|value|cache")
_USUAL_PROMPT = 128
# Whisper's encoder gives 1,500 positions, whatever its decoder's context is.
_USUAL_SOURCE, _LONGEST_SOURCE = 512, 2048


@dataclass(frozen=True)
class Cache:
    """Keys or values, as [batch, heads, length, depth], which each step extends."""

    # The model's input and output.
    past: str
    present: str
    # The node that extends it, and that node's result. They may be in a branch of `choice`.
    node: Node
    extended: str
    choice: Node | None = None


def find_caches(graph: Graph) -> list[Cache]:
    found = (next(_caches_behind(name, name, graph, graph), None) for name in graph.outputs)
    return list({each.past: each for each in found if each}.values())


def cache_inputs(graph: Graph) -> set[str]:
    """The inputs that hold keys or values, if the model is a decoder."""
    own = {each.past for each in find_caches(graph)}
    # Those of cross-attention do not grow, so only their names tell them.
    named = filter(_OF_A_CACHE.search, graph.inputs if own else ())
    return own | {name for name in named if graph.tensor(name).rank == 4}


def _caches_behind(
    present: str, name: str, graph: Graph, model: Graph, choice: Node | None = None
) -> Iterator[Cache]:
    node = graph.producer(copied_from(graph, name))
    if node is None:
        return
    position, past = node.outputs.index(copied_from(graph, name)), ""
    if node.qualified_op == "If" and choice is None:
        for body in node.bodies.values():
            inner = body.outputs[position]
            yield from _caches_behind(present, inner, graph.body(body), model, node)
    elif node.qualified_op == "Concat" and node.attrs["axis"] in (2, -2):
        past = copied_from(graph, node.inputs[0]) if len(node.inputs) == 2 else ""
    elif node.qualified_op in _KEYS_INPUT and position in (1, 2):
        past = copied_from(graph, node.input(_KEYS_INPUT[node.qualified_op] + position - 1))
    shape = model.tensor(past).shape
    if past in model.inputs and shape and len(shape) == 4 and shape[2] is None:
        yield Cache(past, present, node, name, choice)


def copied_from(graph: Graph, name: str) -> str:
    """The tensor that this one is a copy of, in its own type or another."""
    while node := graph.producer(name, "Cast", "Concat", "Identity"):
        # transformers starts a cache as an empty tensor, and appends the past to that.
        filled = [each for each in node.inputs if 0 not in (graph.tensor(each).shape or ())]
        if len(filled) != 1:
            break
        name = filled[0]
    return name


@dataclass(frozen=True)
class Decoder:
    caches: Sequence[Cache]
    entry: DecoderEntry
    # The min, opt and max of the batch, of the new tokens, and of the encoder's positions.
    lengths: Mapping[Length, MinOptMax]

    @property
    def choice(self) -> Node | None:
        """A merged decoder's If, which has one branch for the first step and one for the rest."""
        return self.caches[0].choice

    def sizes(self) -> dict[Length, Size]:
        """Each length as an unknown. The total is the past and the new tokens."""
        sizes: dict[Length, Size] = {
            length: unknown(length, low, high) for length, (low, _, high) in self.lengths.items()
        }
        sizes["past"] = unknown("past", 0, self.entry.context)
        return sizes | {"total": sizes["past"] + sizes["new"]}

    def shapes_from(self, inputs: Sequence[str]) -> SymbolicShapes:
        """For the requests whose lengths agree with each other, and fit into the context."""
        sizes, axes = self.sizes(), self.entry.axes
        given = {
            name: tuple(each if isinstance(each, int) else sizes[each] for each in axes[name])
            for name in inputs
        }
        return SymbolicShapes(given, slack=self.entry.context - sizes["total"])


def find_decoder(graph: Graph, ports: Sequence[Port], context: int, dims: Dimensions) -> Decoder:
    """`dims` may give the batch, the longest prompt, the encoder's length or a head's size."""
    caches = find_caches(graph)
    if not caches:
        raise OptionError(
            "context is for a decoder with a cache, and this model has none: no output is an "
            "input of [batch, heads, length, depth] with the new keys or values appended. Export "
            "it with its cache, as Optimum's tasks that end in -with-past do, or give dims instead."
        )
    by_input = {each.past: each for each in caches}
    others = [port for port in ports if port.name not in by_input]
    states = find_states(graph, others, {each.present: each.past for each in caches})
    others = [port for port in others if port.name not in states.values()]
    tokens = token_input(graph, others)
    held = from_the_encoder(others, tokens)
    axes: dict[str, list[Axis]] = {}
    for port in ports:
        if port.name in by_input:
            axes[port.name] = _cache_axes(port, by_input[port.name], graph, dims)
        elif port.name in states.values():
            axes[port.name] = [n if isinstance(n, int) else "batch" for n in port.shape or ()]
        elif (found := _other_axes(port, port.name in held)) is not None:
            axes[port.name] = found
    if tokens.name not in axes:
        raise OptionError(f"context needs the width of '{tokens.name}' to be fixed in the model.")
    choice, vocabulary = caches[0].choice, table_lengths(graph).get(tokens.name)
    entry = DecoderEntry(
        context=context,
        axes=axes,
        tokens=tokens.name,
        vocabulary=vocabulary,
        logits=_logits(graph, vocabulary),
        caches={each.present: each.past for each in caches},
        states=states,
        held=held,
        first_step=_first_step_outputs(graph, caches, held) if choice else {},
        switch=choice.inputs[0] if choice and choice.inputs[0] in graph.inputs else None,
    )
    lengths: dict[Length, MinOptMax] = {
        "batch": (1, 1, 1),
        "new": (1, min(_USUAL_PROMPT, context), context),
        "source": (1, _USUAL_SOURCE, max(context, _LONGEST_SOURCE)),
    }
    for port in ports:
        for axis, label in zip(axes.get(port.name, ()), port.shape or (), strict=False):
            if isinstance(given := dims.get(str(label)), tuple) and isinstance(axis, str):
                lengths[axis] = _checked(given, axis, str(label), context)
    # A size that the model fixes in its tokens holds for all its inputs.
    for length, size in zip(("batch", "new"), tokens.shape or (), strict=False):
        if isinstance(size, int):
            lengths[length] = size, size, size  # type: ignore[index]
    return Decoder(caches, entry, lengths)


def _logits(graph: Graph, vocabulary: int | None) -> str | None:
    """A decoder that was exported without its head gives hidden states instead."""
    for name in graph.outputs:
        tensor = graph.tensor(name)
        is_as_wide = vocabulary and (tensor.shape or ())[-1:] == (vocabulary,)
        is_named = "logits" in name.lower()
        if "float" in tensor.dtype and tensor.rank in (None, 2, 3) and (is_named or is_as_wide):
            return name
    return None


def _checked(given: MinOptMax, length: Length, label: str, context: int) -> MinOptMax:
    if length in ("past", "total"):
        raise OptionError(f"context decides the range of '{label}', so leave that out of dims.")
    if given[0] < 1 or (length == "new" and given[2] > context):
        most = f"to the context, {context}" if length == "new" else "up"
        raise OptionError(f"dims of '{label}': with context, its sizes go from 1 {most}.")
    # Each step after the prompt has one token, and beams start from one row.
    return given if length == "source" else (1, given[1], given[2])


def _cache_axes(port: Port, cache: Cache, graph: Graph, dims: Dimensions) -> list[Axis]:
    batch, heads, _, depth = port.shape or [None] * 4
    axes: list[Axis] = [batch if isinstance(batch, int) else "batch"]
    for size, known in zip((heads, depth), _head_sizes(cache.node, graph), strict=True):
        given = dims.get(str(size))
        found = size if isinstance(size, int) else given[1] if isinstance(given, tuple) else known
        if found is None:
            raise OptionError(
                f"The graph does not tell the size of the heads in '{port.name}', which is "
                f"{port.shape}. Give it in dims, as in --dim '{size}=64'."
            )
        axes.append(found)
    return [*axes[:2], "past", axes[2]]


def _head_sizes(node: Node, graph: Graph) -> tuple[int | None, int | None]:
    """The number of heads of the keys, and their depth, as far as the graph tells them."""
    if node.qualified_op != GROUP_QUERY:
        shape = graph.tensor(node.inputs[1]).shape or ()
        return (shape[1], shape[3]) if len(shape) == 4 else (None, None)
    heads, queries = node.attrs["kv_num_heads"], node.inputs[0]
    while (source := graph.producer(queries)) and source.op in ("Add", "RotaryEmbedding"):
        queries = next(name for name in source.inputs if not graph.is_constant(name))
    width = (graph.tensor(queries).shape or (None,))[-1]
    if width is None and source and source.op in ("MatMul", "MatMulNBits"):
        width = source.attrs.get("N") or (graph.tensor(source.inputs[1]).shape or (None,))[-1]
    # Without an input for the keys, they are packed beside the queries.
    return heads, width and width // (node.attrs["num_heads"] + 2 * heads * (not node.input(1)))


def _other_axes(port: Port, is_held: bool) -> list[Axis] | None:
    """None for an input that is not known here. It needs a range of its own."""
    shape, is_mask = port.shape, "mask" in port.name.lower()
    if shape is None:
        return None
    usual: dict[int, list[Axis | None]] = {
        1: ["new" if "position" in port.name.lower() else "batch"],
        2: ["batch", "total" if is_mask else "new"],
        3: ["batch", "new", "total" if is_mask else None],
        4: ["batch", None, "new", "total"] if is_mask else [None] * 4,
    }
    if "position" in port.name.lower() and "int" in port.dtype:
        # A vision-language model has positions in time, height and width.
        usual[3] = [None, "batch", "new"]
    if is_held:
        usual = {2: ["batch", "source"], 3: ["batch", "source", None]}
        usual[4] = ["batch", None, "source", None]
    meanings = usual.get(len(shape), [None] * len(shape))
    axes = [n if isinstance(n, int) else each for n, each in zip(shape, meanings, strict=True)]
    return None if None in axes else [each for each in axes if each is not None]


def _first_step_outputs(graph: Graph, caches: Sequence[Cache], held: list[str]) -> dict[str, str]:
    """The outputs that hold cross-attention's cache after a merged decoder's first step.

    No node joins them to their inputs. But the caches are listed in one order on both sides.
    """
    offset = graph.outputs.index(caches[0].present) - graph.inputs.index(caches[0].past)
    positions = {name: graph.inputs.index(name) + offset for name in held}
    return {
        graph.outputs[position]: name
        for name, position in positions.items()
        if graph.tensor(name).rank == 4 and 0 <= position < len(graph.outputs)
    }
