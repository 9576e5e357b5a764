"""Makes up requests all over a model's ranges, to check its engines on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.bundle.manifest import DecoderEntry, GivenRange
from trtsub.checks.inputs.budget import Budget, Cost, Shapes
from trtsub.decoder.conversations import with_its_own_cache
from trtsub.requests.feeds import CONTAINERS, Port, made_up
from trtsub.shapes.ranges.formulas import Formula
from trtsub.values import Feed

_Span = tuple[int, int]
_Sizes = dict[tuple[str, str], list[Any]]
# The spans that an integer input is tried with, widest first. In the first, float32 cannot tell
# neighbours apart. A product of two numbers from the third overflows 32 bits.
_SPANS = (
    *((-(2**29), 2**29), (0, 2**29), (0, 2**20)),
    *((-999, 999), (0, 999), (-2, 2), (0, 9), (0, 3), (0, 1)),
)
_SMALL = 9
# Where in the ranges each request lies, and what is special about its values. Shapes grow and
# shrink in turn. A large model gets only the first few.
_PLAN = (
    *(("low", ""), ("opt", "small"), ("max", ""), ("min", "compared")),
    *(("low", "tiny"), ("low", "missing"), ("low", "huge")),
    *(("low", "ties"), ("any", "masked"), ("low", "positive"), ("max", "ties")),
    *(("min", ""), ("any", "negative"), ("low", "masked"), ("opt", "")),
)
# The same for the accuracy guard. Sound and pictures are smooth, and rounding can cost ten times
# as much on smooth data as on noise. A short request averages less of its error away.
_ORDINARY_PLAN = (("opt", "smooth"), ("short", "faint"), ("min", ""), ("opt", ""), ("max", ""))
# So many of those are run even when the budget is spent.
_FEWEST_ORDINARY = 2


@dataclass(frozen=True)
class Hints:
    """What a model's graph says of its inputs."""

    # Those that decide sizes or iterations of a loop, where a large value would take for ever, and
    # the scales of quantizers. They get small positive values.
    deciding: frozenset[str]
    # The integers that it compares with, which may choose a branch.
    compared: tuple[int, ...]
    # For each input that indexes a table: the table's length.
    tables: Mapping[str, int]
    cost: Cost
    # For a model with a cache, what its inputs are, even if it is compiled without `context`.
    decoder: DecoderEntry | None = None


class Requests:
    """Makes up the requests of one profile."""

    def __init__(
        self,
        ports: Sequence[Port],
        ranges: Sequence[GivenRange],
        hints: Hints,
        sample: Feed,
        budget: Budget,
    ) -> None:
        self._ports, self._hints, self._sample, self._budget = ports, hints, sample, budget
        self._ranges = {(each.name, each.kind): each.points for each in ranges}
        self._formulas = {
            (each.name, axis): formula
            for each in ranges
            for axis, text in each.formulas.items()
            if (formula := Formula.parse(text))
        }
        self._random = np.random.default_rng(0)
        opaque = (port.name for port in ports if port.dtype in (*CONTAINERS, "object"))
        self._is_possible = all(name in sample for name in opaque)

    def varied(self, accepts: Callable[[Feed], bool]) -> Iterator[tuple[Shapes, Iterator[Feed]]]:
        """For each request, its shapes, and the forms to try until the model takes one.

        Each form is more cautious than the last, and none is allocated before it is asked for.
        """
        if self._is_possible:
            spans = self._spans(accepts)
            for point, style in _PLAN:
                sizes = [self._affordable(point, in_step) for in_step in (False, True)]
                forms = self._forms(sizes[point not in ("low", "any") :], spans, style)
                yield self._shapes(sizes[0]), forms

    def ordinary(self, run: Callable[[Feed], Feed]) -> Iterator[Feed]:
        """For the accuracy guard: the request that `verify` makes up, and some more.

        `run` gives the model's outputs, from which a decoder's cache is taken.
        """
        if not self._is_possible:
            return
        if self._budget.fits_at_need(shapes := self._shapes(sizes := self._sizes("opt", True))):
            self._budget.spend(shapes)
            yield made_up(self._ports, sizes)
        for number, (point, style) in enumerate(_ORDINARY_PLAN):
            shapes = self._shapes(sizes := self._affordable(point, True))
            fits = self._budget.fits_at_need if number < _FEWEST_ORDINARY else self._budget.fits
            if fits(shapes):
                self._budget.spend(shapes)
                # Beside token ids, real numbers are a cache or a state, and no smooth signal.
                feed = self._feed(sizes, self._declared_spans, "" if self._hints.tables else style)
                decoder = self._hints.decoder
                yield with_its_own_cache(feed, decoder, run) if decoder else feed

    def loud(self) -> Iterator[Feed]:
        """Strong noise, for a model such as a detector that finds nothing in ordinary requests."""
        sizes = self._sizes("opt", True)
        if self._is_possible and self._budget.fits_at_need(self._shapes(sizes)):
            yield self._feed(sizes, self._declared_spans, "loud")

    def extreme(self) -> Iterator[Feed]:
        """A request that makes sums large: the longest, with full masks and the brightest bytes.

        Real numbers declare no range, so a model that takes nothing else has no such request.
        """
        if self._is_possible and any("float" not in port.dtype for port in self._ports):
            sizes, spans = self._longest("max"), self._declared_spans
            brightest = {
                n: (high, high) for n, (_, high) in spans.items() if n not in self._hints.tables
            }
            if self._budget.fits_at_need(self._shapes(sizes)):
                yield self._feed(sizes, spans | brightest, "full")

    @property
    def _declared_spans(self) -> dict[str, _Span]:
        """Those of the inputs that are bytes or look up a table. Other integers are ones."""
        spans = {
            port.name: (int(np.iinfo(port.dtype).min), int(np.iinfo(port.dtype).max))
            for port in self._ports
            if port.dtype in ("int8", "uint8") and port.name not in self._hints.deciding
        }
        return spans | {name: (0, length - 1) for name, length in self._hints.tables.items()}

    def _forms(
        self, tries: Sequence[_Sizes], spans: Mapping[str, _Span], style: str
    ) -> Iterator[Feed]:
        for sizes in tries:
            yield self._feed(sizes, spans, style)
            for value in (1, 0) if spans else ():
                yield self._feed(sizes, dict.fromkeys(spans, (value, value)), "")

    def _spans(self, accepts: Callable[[Feed], bool]) -> dict[str, _Span]:
        """For each integer input, the widest span of values that the model accepts."""
        integers = [
            port
            for port in self._ports
            if "int" in port.dtype and (port.name, "values") not in self._ranges
        ]
        tables, sizes = self._hints.tables, self._sizes("min", True)
        spans = {port.name: (0, tables[port.name] - 1) for port in integers if port.name in tables}
        others = [port for port in integers if port.name not in tables]
        if not others or not self._budget.fits_at_need(self._shapes(sizes)):
            return spans
        bases = ({port.name: (n, n) for port in integers} for n in (1, 0))
        base = next((each for each in bases if accepts(self._feed(sizes, each, ""))), None)
        for port in others:
            is_deciding, limits = port.name in self._hints.deciding, np.iinfo(port.dtype)
            least, most = (0, _SMALL) if is_deciding else (limits.min, limits.max)
            tried = dict.fromkeys((max(low, least), min(high, most)) for low, high in _SPANS)
            taken: dict[int, bool] = {}

            def takes(end: int, name: str = port.name, taken: dict[int, bool] = taken) -> bool:
                if base and end not in taken:
                    taken[end] = accepts(self._feed(sizes, base | {name: (end, end)}, ""))
                return taken.get(end, False)

            widest = (span for span in tried if takes(span[1]) and takes(span[0]))
            spans[port.name] = next(widest, (base or {}).get(port.name, (1, 1)))
        return spans

    def _affordable(self, point: str, in_step: bool) -> _Sizes:
        """A request that is too large keeps only its longest dimension, and then less of that."""
        sizes = self._sizes(point, in_step)
        if point not in ("max", "any") or self._budget.fits(self._shapes(sizes)):
            return sizes
        return self._longest(point)

    def _longest(self, point: str) -> _Sizes:
        shapes = [points for (_, kind), points in self._ranges.items() if kind == "shape"]
        ends = {(low, high) for each in shapes for low, _, high in zip(*each, strict=True)}
        longest = max(ends, key=lambda each: (each[1] - each[0], each), default=None)
        for halvings in range(32):
            sizes = self._sizes(point, True, longest if point == "max" else None, 0.5**halvings)
            if self._budget.fits(self._shapes(sizes)):
                break
        return sizes

    def _shapes(self, sizes: _Sizes) -> Shapes:
        return {name: shape for (name, kind), shape in sizes.items() if kind == "shape"}

    def _sizes(
        self, point: str, in_step: bool, only: tuple[Any, Any] | None = None, reach: float = 1
    ) -> _Sizes:
        """Dimensions of one name move together. `in_step`, all do, by the steps of their ranges.

        With `only`, those with other ends stay at their min. `reach` shortens each range.
        """
        share = self._random.random()
        drawn: dict[Any, Any] = {}

        def size(label: Any, low: Any, opt: Any, high: Any) -> Any:
            if isinstance(low, float) or low == high or point in ("min", "opt"):
                return {"min": low, "max": high}.get(point, opt)
            if point == "short":
                step = math.gcd(opt - low, high - low)
                return low + step * ((opt - low) // step // 8)
            if only not in (None, (low, high)):
                return low
            step = math.gcd(opt - low, high - low) if in_step or point == "max" else 1
            steps = int(reach * ((high - low) // step))
            if point == "max":
                return low + step * steps
            steps = min(steps, (3 if in_step else 7) if point == "low" else high)
            part = share if in_step else self._random.random()
            return drawn.setdefault((label, low, high), low + step * int(part * (steps + 1)))

        labels = {port.name: port.shape or () for port in self._ports}
        sizes: _Sizes = {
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
        style: str,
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
                values = self._values(port, shape, spans.get(port.name, (1, 1)), style)
                feed[port.name] = np.asarray(values).astype(port.dtype)
        return feed

    def _values(self, port: Port, shape: tuple[int, ...], span: _Span, style: str) -> Any:
        random, is_deciding = self._random, port.name in self._hints.deciding
        if port.dtype == "bool":
            values = np.asarray(random.random(shape) < (1 if style == "full" else 0.5))
        elif "int" in port.dtype:
            values = np.asarray(self._integers(shape, span, style))
        elif is_deciding:
            return 0.5 + random.random(shape)
        else:
            values = np.asarray(random.standard_normal(shape, np.float32))
            far = 10 if port.dtype == "float16" else 1e6
            # One sign is for the conditions that go by a sum.
            changes: dict[str, Any] = {
                "positive": np.abs,
                "negative": lambda x: -np.abs(x),
                "ties": np.round,
                "smooth": _smoothed,
                "faint": lambda x: _smoothed(x) / 5,
                "loud": lambda x: 3 * x,
                "tiny": lambda x: x / far,
                "huge": lambda x: x * far,
                "missing": lambda x: np.where(x == x.min(initial=np.inf), np.nan, x),
            }
            values = np.asarray(changes.get(style, np.asarray)(values))
        if style == "masked" and values.size > 1 and ("int" not in port.dtype or span[0] <= 0):
            # In a mask, these are rows that hide everything, whichever value hides.
            rows = values.reshape(-1, shape[-1])
            rows[0], rows[1:2] = 0, min(1, span[1])
        return values

    def _integers(self, shape: tuple[int, ...], span: _Span, style: str) -> Any:
        random, (low, high) = self._random, span
        compared = [each for each in self._hints.compared if low <= each <= high]
        if style == "compared" and compared:
            return random.choice(compared, shape)
        if style in ("small", "compared", "ties", "masked", "positive", "negative") and low < high:
            # Small numbers meet each other, and the model's own.
            return random.choice([*compared, *range(max(low, -2), min(high, 4) + 1)], shape)
        values = np.asarray(random.integers(low, high + 1, shape))
        # The last entry of a table, or the greatest position.
        values.reshape(-1)[1:][-1:] = high
        return values


def _smoothed(noise: Any) -> Any:
    """A random walk along each long axis, scaled back to a mean of 0 and a deviation of 1."""
    long_axes = [axis for axis, size in enumerate(noise.shape) if size > _SMALL]
    if not (long_axes and noise.size):
        return noise
    for axis in long_axes:
        noise = np.cumsum(noise, axis)
    return (noise - noise.mean()) / noise.std()
