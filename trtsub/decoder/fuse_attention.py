"""Makes one CachedAttention op of each attention that reads a decoder's cache.

The op takes the keys and values with their own number of heads, so nothing repeats or transposes
the cache. Its one additive mask is made apart from the scores, so that the host can make it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from onnx.helper import make_attribute

from trtsub.decoder.detect import copied_from
from trtsub.ir.cached_attention import DOMAIN, NAME, OPSET, cached_attentions
from trtsub.ir.index import Graph, Node, Width
from trtsub.ir.op_facts import RESHAPING
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import onnx_dtype
from trtsub.passes.tuning.attention import (
    ABSORBS,
    AttentionPattern,
    attentions,
    is_along_rows,
    nan_guard,
)
from trtsub.passes.tuning.editor import Editor, TuningError
from trtsub.shapes.symbolic.expressions import Size, evaluated, variables
from trtsub.values import Array

# A fill at least this low leaves a masked key no weight, in fp16 too.
HIDES = -6e4
ONE_MORE_KEY = [0, 0, 0, 0, 0, 0, 1, 0]
# Any lengths will do for following a layout, as long as they differ.
_LENGTHS = {"batch": 2, "new": 3, "past": 2, "source": 7}


@dataclass(frozen=True)
class _Operand:
    """A product's operand that is a cache, with its heads repeated, and perhaps scaled."""

    cache: str
    factors: list[str]
    # Whether it has one more key or value, of zeros, whose score the mask gives.
    has_sink: bool


def cached_attention(editor: Editor) -> None:
    """Gives each attention the form in which the engine can keep its cache in place."""
    graph = editor.graph
    # A rewrite runs on the bodies of If and Loop too, which have no cache of their own.
    own = ((extended, past) for extended, past in editor.caches.items() if past in graph.inputs)
    caches = {copied_from(graph, extended): past for extended, past in own}
    unread = dict(caches)
    for attention in attentions(graph):
        product = attention.products[0]
        if product.op == "MatMul" and (
            keys := _operand(editor, product, caches.keys(), is_transposed=True)
        ):
            values = _rewrite(editor, attention, product, keys, [*caches])
            unread = {n: each for n, each in unread.items() if n not in (keys.cache, values)}
    for past in unread.values():
        raise TuningError(f"no attention of a form that trtsub knows reads '{past}'")


def without_a_sink(graph: Graph, name: str) -> str:
    """The keys or values that a sink's row of zeros was appended to, or else these themselves."""
    pad = graph.producer(name, "Pad")
    is_plain = pad and not any(pad.inputs[2:]) and pad.attrs.get("mode", "constant") == "constant"
    pads = graph.constant(pad.input(1)) if pad and is_plain else None
    return pad.inputs[0] if pad and pads is not None and pads.tolist() == ONE_MORE_KEY else name


def attention_by_lengths(editor: Editor) -> None:
    """Lets attention on a cache take each row's length, where its mask is only causal."""
    for node in cached_attentions(editor.graph):
        marked = node.rewired()
        marked.proto.attribute.append(make_attribute("by_lengths", 1))
        editor.replace(node, marked)


def _rewrite(
    editor: Editor, attention: AttentionPattern, first: Node, keys: _Operand, caches: list[str]
) -> str:
    """Returns the cache of its values."""
    graph, softmax = editor.graph, attention.softmax
    guard = nan_guard(editor, softmax)
    weights = (guard or softmax).outputs[0]
    while copy := editor.only_reader(weights, "Cast", "Identity"):
        weights = copy.outputs[0]
    last = editor.only_reader(weights, "MatMul")
    values = last and _operand(editor, last, caches, is_transposed=False)
    is_by_row = is_along_rows(softmax, 4)
    if not (last and values and is_by_row) or values.factors or keys.has_sink != values.has_sink:
        raise TuningError(f"the attention at '{softmax.name}' has a form that trtsub does not know")
    steps = [node for node, _ in attention.steps]
    # The mask's nodes stand for no product, so they stay as they are when one is raised to fp32.
    masking = editor.instead_of(softmax, opset=OPSET)
    mask = _Mask(editor, masking, first.inputs[0], keys)
    factors = [(name, False) for name in keys.factors]
    for node, scores in attention.steps:
        factors += mask.follow(node, scores)
    patch = editor.instead_of(last, first, softmax, *steps, opset=OPSET)
    queries, scale = first.inputs[0], 1.0
    while (mul := graph.producer(queries, "Mul")) and editor.graph.scalar(
        mul.inputs[1]
    ) is not None:
        factors.append((mul.inputs[1], False))
        queries = mul.inputs[0]
    for name, divides in factors:
        if (number := editor.graph.scalar(name) or 0) > 0:
            scale *= 1 / number if divides else number
        else:
            factor = patch.op("CastLike", name, queries)
            queries = patch.op("Div" if divides else "Mul", queries, factor)
    dtype = graph.tensor(queries).dtype
    zero = np.zeros((), dtype)
    bias, has_scores, has_keys = mask.finished(dtype)
    if mask.may_absorb:
        queries = patch.op("Where", has_scores, queries, zero)
    cached = (_as_type(patch, name, dtype) for name in (keys.cache, values.cache))
    if keys.has_sink:
        cached = (patch.op("Pad", each, ONE_MORE_KEY) for each in cached)
    y = patch.op(NAME, queries, *cached, bias, domain=DOMAIN, scale=scale)
    if guard and mask.may_hide_all:
        y = patch.op("Where", has_keys, y, zero)
    patch.op("Identity", y, into=last.outputs[0])
    return values.cache


def _as_type(patch: Patch, name: str, dtype: str) -> str:
    return name if patch.graph.tensor(name).dtype == dtype else patch.cast(name, dtype)


class _Mask:
    """Does to a tensor of zeros what the model does to the scores."""

    def __init__(self, editor: Editor, patch: Patch, queries: str, keys: _Operand) -> None:
        self._editor, self._patch = editor, patch
        new, total = (patch.op("Shape", name, start=2, end=3) for name in (queries, keys.cache))
        columns = patch.op("Add", total, [1]) if keys.has_sink else total
        shape = patch.op("Concat", [1, 1], new, columns, axis=0)
        self._bias = patch.op("Expand", np.float32(0), shape)
        self._sources: list[str] = []
        # A row whose largest entry is below this has lost its scores.
        self._absorbs = HIDES if editor.graph.tensor(queries).dtype == "float16" else ABSORBS

    def follow(self, node: Node, scores: str) -> list[tuple[str, bool]]:
        """Returns the factor that the node scales the scores by, and whether it divides."""
        editor, patch = self._editor, self._patch
        others = [name for name in node.inputs if name != scores]
        if node.op in ("Cast", "Identity"):
            return []
        is_scaling = node.op == "Mul" or (node.op == "Div" and node.inputs[0] == scores)
        if is_scaling and not self._sources and _is_one_number(editor, others[0]):
            return [(others[0], node.op == "Div")]
        fill = editor.graph.scalar(others[-1]) if node.op in ("Max", "Where") else None
        if node.op != "Add" and (fill is None or fill > HIDES):
            raise TuningError(f"the {node.op} '{node.name}' on the scores is no mask")
        self._absorbs = self._absorbs if node.op == "Add" else HIDES
        self._sources += others
        operands = (self._bias if name == scores else self._widened(name) for name in node.inputs)
        self._bias = patch.op(node.op, *operands, width=Width.WIDE)
        return []

    def finished(self, dtype: str) -> tuple[str, str, str]:
        """The mask, and for each row whether its scores count, and whether it sees any key.

        Softmax ignores a shift of a row, so each row is shifted until its largest entry is zero.
        Then 16 bits can hold it, and no row is all -inf.
        """
        op, zero = self._patch.op, np.float32(0)
        top = self._patch.reduce("ReduceMax", self._bias, [-1])
        has_keys = op("Greater", top, np.float32(-np.inf))
        shifted = op(
            "Where", has_keys, op("Sub", self._bias, top, width=Width.WIDE), zero, width=Width.WIDE
        )
        has_scores = op("Greater", top, np.float32(self._absorbs))
        return op("Cast", shifted, to=onnx_dtype(dtype)), has_scores, has_keys

    @property
    def may_absorb(self) -> bool:
        """Whether a row may be all of a fill so low that each key gets the same weight."""
        return any(np.isfinite(each).any() for each in self._fills())

    @property
    def may_hide_all(self) -> bool:
        return any(np.isinf(each).any() for each in self._fills())

    def _fills(self) -> list[Array]:
        """The low numbers that the mask is made of. One that a request gives may have any."""
        graph, fills, pending, seen = self._editor.graph, [], list(self._sources), set[str]()
        while pending:
            if (name := pending.pop()) in seen or "float" not in graph.tensor(name).dtype:
                continue
            seen.add(name)
            if node := graph.producer(name):
                pending += node.reads * (node.op != "Shape")
                fills.append(np.asarray(node.attrs.get("value", 0)))
            else:
                given = graph.constant(name)
                fills.append(np.array([-np.inf, HIDES]) if given is None else given)
        return [each[each <= HIDES] for each in fills]

    def _widened(self, name: str) -> str:
        is_condition = self._editor.graph.tensor(name).dtype == "bool"
        return name if is_condition else _as_type(self._patch, name, "float32")


def _is_one_number(editor: Editor, name: str) -> bool:
    dims = editor.dims(name)
    return dims is not None and all(size == 1 for size in dims)


def _operand(
    editor: Editor, product: Node, caches: Collection[str], is_transposed: bool
) -> _Operand | None:
    """The product's second operand, if each head of the first meets its own head of a cache."""
    name, factors, nodes = product.inputs[1], list[str](), []
    while (cache := without_a_sink(editor.graph, name)) not in caches:
        node = editor.graph.producer(
            name, "Cast", *RESHAPING, "Expand", "Mul", "Slice", "Transpose"
        )
        if node is None or (node.op == "Mul" and not _is_one_number(editor, node.inputs[1])):
            return None
        factors += node.inputs[1:] if node.op == "Mul" else ()
        nodes.append(node)
        name = node.inputs[0]
    # Exporters repeat and transpose in many ways, so the nodes are tried on numbered elements.
    shape, queries = (_at_some_lengths(editor.dims(each)) for each in (name, product.inputs[0]))
    if not (shape and queries and len(queries) == 4) or queries[1] % shape[1]:
        return None
    numbered = moved = np.arange(np.prod(shape)).reshape(shape)
    for node in reversed(nodes):
        after = _at_some_lengths(editor.dims(node.outputs[0]))
        if after is None or (node.op in ("Mul", "Slice") and after != moved.shape):
            return None
        if node.op == "Transpose":
            moved = moved.transpose(node.attrs.get("perm"))
        else:
            moved = np.broadcast_to(moved, after) if node.op == "Expand" else moved.reshape(after)
    wanted = numbered.swapaxes(2, 3) if is_transposed else numbered
    # One head for all is broadcast by the product itself.
    times = 1 if moved.shape[1:2] == (1,) else queries[1] // shape[1]
    is_in_order = np.array_equal(moved, wanted.repeat(times, 1))
    return _Operand(cache, factors, cache != name) if is_in_order else None


def _at_some_lengths(dims: Sequence[Size] | None) -> tuple[int, ...] | None:
    if dims is None or not all(variables(size) <= _LENGTHS.keys() for size in dims):
        return None
    return tuple(evaluated(size, _LENGTHS) for size in dims)
