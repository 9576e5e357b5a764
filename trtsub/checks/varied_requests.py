"""Makes up requests all over a model's ranges, to check its engines on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.bundle.manifest import GivenRange
from trtsub.feeds import CONTAINERS, Port
from trtsub.graph.index import Graph, walk
from trtsub.graph.op_facts import READS_SHAPE_ONLY, size_inputs
from trtsub.shapes.formulas import Formula

Feed = dict[str, Any]
_Span = tuple[int, int]
# The spans that an integer input is tried with, widest first. A product of two such numbers
# overflows 32 bits, and a sum does not.
_SPANS = (-(2**20), 2**20), (0, 2**20), (-999, 999), (0, 999), (-2, 2), (0, 9), (0, 3), (0, 1)
_SMALL = 9
# Where in the ranges each request lies. Shapes grow and shrink in turn.
_PLACES = "low", "opt", "min", "low", "any", "low", "max", "min", "any", "low", "any", "opt"


@dataclass(frozen=True)
class Hints:
    """What a model's graph says of its inputs."""

    # Those that decide sizes or turns of a loop, where a large value would take for ever.
    deciding: frozenset[str]
    # The integers that it compares with, which may choose a branch.
    compared: tuple[int, ...]

    @staticmethod
    def of(graph: Graph) -> "Hints":
        deciding, compared = set[str](), set[int]()
        for node in reversed(list(walk(graph.nodes))):
            deciding.update(size_inputs(node))
            if node.op == "Loop":
                deciding.update(node.reads[:2] if node.input(0) else node.reads)
            if node.op not in READS_SHAPE_ONLY and not deciding.isdisjoint(node.writes):
                deciding.update(node.reads)
            for name in node.inputs if node.op.startswith(("Equal", "Greater", "Less")) else ():
                value = graph.tensor(name).value
                if value is not None and value.size == 1 and value.dtype.kind == "i":
                    compared.add(value.item())
        small = sorted(each for each in compared if abs(each) <= 2**20)
        return Hints(frozenset(deciding).intersection(graph.inputs), tuple(small))


class Requests:
    """Those of one profile. `accepts` tells whether the model answers one, with finite numbers."""

    def __init__(
        self,
        ports: Sequence[Port],
        ranges: Sequence[GivenRange],
        hints: Hints,
        sample: Feed,
        accepts: Callable[[Feed], bool],
    ) -> None:
        self._ports, self._hints, self._sample = ports, hints, sample
        self._ranges = {(each.name, each.kind): each.points for each in ranges}
        self._formulas = {
            (each.name, axis): formula
            for each in ranges
            for axis, text in each.formulas.items()
            if (formula := Formula.parse(text))
        }
        self._random = np.random.default_rng(0)
        self._accepts = accepts

    def __iter__(self) -> Iterator[Iterator[Feed]]:
        """For each request, the forms to try until the model takes one: each is more cautious."""
        opaque = (port.name for port in self._ports if port.dtype in (*CONTAINERS, "object"))
        if all(name in self._sample for name in opaque):
            spans = self._spans()
            for number, place in enumerate(_PLACES):
                yield self._forms(place, spans, number)

    def _forms(self, place: str, spans: Mapping[str, _Span], number: int) -> Iterator[Feed]:
        for in_step in (False, True) if place in ("low", "any") else (True,):
            sizes = self._sizes(place, in_step)
            yield self._feed(sizes, spans, number)
            for value in (1, 0) if spans else ():
                yield self._feed(sizes, dict.fromkeys(spans, (value, value)), number)

    def _spans(self) -> dict[str, _Span]:
        """For each integer input, the widest that the model accepts."""
        integers = [
            port
            for port in self._ports
            if "int" in port.dtype and (port.name, "values") not in self._ranges
        ]
        sizes, spans = self._sizes("min", True), {}
        bases = ({port.name: (n, n) for port in integers} for n in (1, 0) if integers)
        base = next((each for each in bases if self._accepts(self._feed(sizes, each, 0))), None)
        for port in integers:
            most = _SMALL if port.name in self._hints.deciding else np.iinfo(port.dtype).max
            least = 0 if port.name in self._hints.deciding else np.iinfo(port.dtype).min
            tried = dict.fromkeys((max(low, least), min(high, most)) for low, high in _SPANS)
            spans[port.name] = next(
                (
                    span
                    for span in tried
                    if base
                    and all(
                        self._accepts(self._feed(sizes, base | {port.name: (end, end)}, 0))
                        for end in span[::-1]
                    )
                ),
                (base or {}).get(port.name, (1, 1)),
            )
        return spans

    def _sizes(self, place: str, in_step: bool) -> dict[tuple[str, str], list[Any]]:
        """Dimensions of one name move together. `in_step`, all do, by the steps of their ranges."""
        share = self._random.random()
        drawn: dict[Any, Any] = {}

        def size(label: Any, low: Any, opt: Any, high: Any) -> Any:
            if place not in ("low", "any") or isinstance(low, float) or low == high:
                return {"min": low, "max": high}.get(place, opt)
            step = math.gcd(opt - low, high - low) if in_step else 1
            steps = min((high - low) // step, (3 if in_step else 7) if place == "low" else high)
            part = share if in_step else self._random.random()
            return drawn.setdefault((label, low, high), low + step * int(part * (steps + 1)))

        labels = {port.name: port.shape or () for port in self._ports}
        sizes: dict[tuple[str, str], list[Any]] = {
            (name, kind): [
                size(
                    (*labels[name], *[None] * (axis + 1))[axis] if kind == "shape" else name, *each
                )
                for axis, each in enumerate(zip(*points, strict=True))
            ]
            for (name, kind), points in self._ranges.items()
            if name in labels
        }
        named = {
            str(label): each
            for name, shape in labels.items()
            for label, each in zip(shape, sizes.get((name, "shape"), ()), strict=False)
        }
        for (name, axis), formula in self._formulas.items():
            if named.keys() >= {*formula.names}:
                sizes[name, "shape"][axis] = max(0, int(formula.at(named)))
        return sizes

    def _feed(
        self,
        sizes: Mapping[tuple[str, str], Sequence[Any]],
        spans: Mapping[str, _Span],
        number: int,
    ) -> Feed:
        feed = {}
        for port in self._ports:
            declared = [size if isinstance(size, int) else 1 for size in port.shape or ()]
            shape = tuple(sizes.get((port.name, "shape"), declared))
            given, real = sizes.get((port.name, "values")), self._sample.get(port.name)
            if port.dtype in (*CONTAINERS, "object"):
                feed[port.name] = real
            elif given is not None and len(given) == math.prod(shape):
                feed[port.name] = np.array(given, port.dtype).reshape(shape)
            elif port.name in self._hints.deciding and real is not None and real.shape == shape:
                feed[port.name] = real
            else:
                values = self._values(port, shape, spans.get(port.name, (1, 1)), number)
                feed[port.name] = np.asarray(values).astype(port.dtype)
        return feed

    def _values(self, port: Port, shape: tuple[int, ...], span: _Span, number: int) -> Any:
        random, (low, high) = self._random, span
        if port.dtype == "bool":
            return random.random(shape) < 0.5
        if "int" not in port.dtype:
            if port.name in self._hints.deciding:
                return 0.5 + random.random(shape)
            # Either sign in turn, for the conditions that go by a sum.
            values = random.standard_normal(shape, np.float32)
            return values if number % 3 else np.abs(values) * (-1 if number % 2 else 1)
        compared = [each for each in self._hints.compared if low <= each <= high]
        if number % 2 and low < high:
            # Small numbers meet each other, and the model's own.
            near = [*compared, *range(max(low, -2), min(high, 4) + 1)]
            return random.choice(compared if compared and number % 4 == 1 else near, shape)
        return random.integers(low, high + 1, shape)
