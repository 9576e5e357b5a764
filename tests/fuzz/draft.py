"""A graph under construction. Each node is run on every request as it is added.

So shapes are observed, not inferred, and a move may try what turns out to be invalid.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from tests.fuzz.case import answers, assembled, declared, reads

MOST_ELEMENTS = 4096
LARGEST, LARGEST_INTEGER = 200, 2**40


class Unfit(Exception):
    """The move cannot be made here."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple  # One for each request.

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def sizes(self):
        """For each axis, its size in each request."""
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def dims(self):
        """None for an axis that varies."""
        return [each[0] if len(set(each)) == 1 else None for each in self.sizes]


class Draft:
    def __init__(self, random, inputs, opset, may_be_empty):
        self.random, self.values = random, list(inputs)
        self.opset, self.may_be_empty = opset, may_be_empty
        self.nodes, self.weights = [], []
        self._known = {value.name: value for value in inputs}
        self._requests = len(inputs[0].arrays)

    def choose(self, *options):
        if not options:
            raise Unfit
        return options[self.random.integers(len(options))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, kinds="f", ranks=range(1, 6), where=lambda value: True):
        """Recent values are favoured, which makes graphs deep."""
        fit = [v for v in self.values if v.dtype.kind in kinds and v.rank in ranks and where(v)]
        return self.choose(*fit[-self.choose(1, 3, len(fit)) :])

    def partner(self, value, kinds=None):
        """A value that broadcasts with `value`, and has its type unless `kinds` are given."""

        def fits(other):
            pairs = zip(value.sizes[::-1], other.sizes[::-1], strict=False)
            broadcasts = all(a == b or {1} in (set(a), set(b)) for a, b in pairs)
            return other is not value and broadcasts and (kinds or other.dtype == value.dtype)

        return self.pick(kinds or value.dtype.kind, range(6), fits)

    def axis(self, value):
        return self.between(-value.rank, value.rank - 1)

    def constant(self, content, dtype=np.int64):
        array, name = np.asarray(content, dtype), f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        self._known[name] = Value(name, (array,) * self._requests)
        return self._known[name]

    def normal(self, *shape, scale=1.0):
        return self.constant((scale * self.random.standard_normal(shape)).round(3), np.float32)

    def add(self, op, *inputs, outputs=1, **attributes):
        """An input that is a list or an int becomes an int64 constant, and a float a float32."""
        name = f"{op.lower()}{len(self.nodes)}"
        names = [name, *(f"{name}_{index}" for index in range(1, outputs))]
        given = [self._name(each) for each in inputs]
        given, moved = self._in_opset(op, given)
        node = helper.make_node(op, given, names, name, **attributes, **moved)
        made = [Value(*each) for each in zip(names, self._run(node), strict=True)]
        if not all(self._is_tame(array) for value in made for array in value.arrays):
            raise Unfit
        self.nodes.append(node)
        self._known |= {value.name: value for value in made}
        self.values += made
        return made[0] if outputs == 1 else made

    def attempt(self, move, most_nodes):
        """Makes the whole move, or none of it."""
        nodes, weights, values = len(self.nodes), len(self.weights), len(self.values)
        try:
            move(self)
            if len(self.nodes) > most_nodes:
                raise Unfit
        except Unfit:
            del self.nodes[nodes:], self.weights[weights:], self.values[values:]

    def _name(self, given):
        if given is None:
            return ""
        if not isinstance(given, Value):
            given = self.constant(given, np.float32 if isinstance(given, float) else np.int64)
        return given.name

    def _in_opset(self, op, inputs):
        """The inputs that stay, and those that are attributes in an old opset."""
        if not defs.has(op, self.opset):
            raise Unfit
        schema, moved = defs.get_schema(op, self.opset), {}
        for formal, name in list(zip(defs.get_schema(op).inputs, inputs, strict=False))[
            schema.max_input :
        ]:
            key = {"K": "k", "constant_value": "value"}.get(formal.name, formal.name)
            value = self._known[name].arrays[0] if name else None
            if value is None or (key == "steps" and (value == 1).all()):
                continue
            if key not in schema.attributes or all(each.name != name for each in self.weights):
                raise Unfit
            kind = schema.attributes[key].type.name
            moved[key] = (
                {"FLOAT": float, "INT": int}[kind](value.item())
                if kind != "INTS"
                else value.tolist()
            )
        return inputs[: schema.max_input], moved

    def _is_tame(self, array):
        largest = LARGEST_INTEGER if array.dtype == np.int64 else LARGEST
        fits = (array.size or self.may_be_empty) and array.size <= MOST_ELEMENTS and array.ndim <= 5
        return fits and np.abs(array).max(initial=0) <= largest

    def _run(self, node):
        needed = [self._known[name] for name in sorted(reads(node))]
        inputs = [declared(value.name, value.arrays[0]) for value in needed]
        model = assembled(
            self.opset, [node], inputs, [onnx.ValueInfoProto(name=n) for n in node.output]
        )
        feeds = [{v.name: v.arrays[index] for v in needed} for index in range(self._requests)]
        try:
            return list(zip(*answers(model, feeds), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base.
            raise Unfit from error
