"""How far each output may be off, for `verify` and for the accuracy guard."""

import copy
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtsub.bundle.manifest import DecoderEntry, Manifest
from trtsub.checks.compare.metrics import BuiltInMetric, Metric, read_metric
from trtsub.errors import OptionError, listing, suggestion
from trtsub.ir.patterns import matching_glob
from trtsub.options.precision import NumberFormat, Precision
from trtsub.options.readers import many, positive_number
from trtsub.output_error import ATOL, Measure, floor_for
from trtsub.requests.feeds import Port
from trtsub.values import Feed, Value

_REST = "*"
# Stands for infinity, which a manifest's JSON cannot hold.
UNBOUNDED = sys.float_info.max
_MANTISSA_BITS = {NumberFormat.FP16: 10, NumberFormat.BF16: 7}
# The mean KL divergence that a decoder's logits may have, by the bits of its narrowest format.
_MOST_DIVERGENCE = {16: 0.001, 8: 0.01, 4: 0.15}
# One token's divergence is often ten times the mean, so a short request could not be held to that.
_FEWEST_TOKENS = 32


def read_tolerance(option: str, value: Value) -> dict[str, float]:
    """By glob, from a number, a mapping, or the command line's NAME=NUMBER."""
    if not isinstance(value, Mapping):
        given = (p for e in many(value) for p in (e.split(",") if isinstance(e, str) else [e]))
        parts = (e.rpartition("=") if isinstance(e, str) else ("", "", e) for e in given)
        value = {glob if sign else _REST: number for glob, sign, number in parts}
    read = {}
    for glob, number in value.items():
        name = str(glob).strip()
        if not name or (name == _REST and ":" in str(number)):
            raise OptionError(f"{option} is a number, or OUTPUT=NUMBER for one output.")
        about = option if name == _REST else f"{option} of '{name}'"
        read[name] = min(positive_number(about, number, most=math.inf), UNBOUNDED)
    return read


@dataclass(frozen=True)
class Tolerances:
    """A metric judges outputs that are not `named`, and is held to the `rest`."""

    rest: float
    named: dict[str, float] = field(default_factory=dict)
    metric: Metric | None = None
    # The tolerance that goes with the bundle's precision.
    usual: float = Precision.FP32.tolerance
    atol: float = ATOL
    # If rounding moves most of an output by more than this, the comparison is inconclusive.
    # By default, that is a third of the output's tolerance.
    most_noise: float | None = None
    # The only outputs that the metric judges, if it is a built-in one.
    for_the_metric: frozenset[str] | None = None
    # For the default tolerance of 16 bits, which follows the model: the mantissa bits of that type.
    mantissa_bits: int | None = None
    # An error above this share of the tolerance is measured against the model's own rounding.
    aim: float = 1
    # For a decoder that is judged by its logits: its caches and states, which need only be finite.
    unjudged: frozenset[str] = frozenset()

    def with_metric(self, metric: Metric | None, outputs: Sequence[Port]) -> "Tolerances":
        judged = metric.judged(outputs) if isinstance(metric, BuiltInMetric) else None
        return replace(self, metric=metric, for_the_metric=judged)

    def with_globs(self, globs: Mapping[str, float], outputs: Collection[str]) -> "Tolerances":
        """An output's own name comes first, then the first glob that matches."""
        patterns = [glob for glob in globs if glob != _REST]
        for glob in patterns:
            if not any(matching_glob(name, [glob]) for name in outputs):
                raise OptionError(
                    f"The tolerance for '{glob}' matches no output.{suggestion(glob, outputs)} "
                    f"The outputs are {listing(outputs)}."
                )
        found = {n: n if n in patterns else matching_glob(n, patterns) for n in outputs}
        named = {name: globs[glob] for name, glob in found.items() if glob}
        if _REST in globs:
            bits = self.mantissa_bits if self.metric else None
            return replace(self, rest=globs[_REST], named=named, mantissa_bits=bits)
        return replace(self, named=self.named | named)

    @property
    def are_off(self) -> bool:
        return min([self.rest, *self.named.values()]) == UNBOUNDED

    def without_metric(self) -> "Tolerances":
        """A metric's tolerance is in its own units, which say nothing about a tensor."""
        return replace(self, rest=self.usual, metric=None) if self.metric else self

    def measure_of(self, output: str) -> Measure:
        return Measure(self.of(output), self.atol, floor_for(self.usual))

    def of(self, output: str) -> float:
        if output in self.unjudged:
            return UNBOUNDED
        is_rest = self.metric is None or self.is_by_metric(output)
        return self.named.get(output, self.rest if is_rest else self.usual)

    def follows_the_model(self, output: str) -> bool:
        """Whether its worst row may be as far off as the model's own rounding explains."""
        return not (self.mantissa_bits is None or output in self.named or self.is_by_metric(output))

    def is_by_metric(self, output: str) -> bool:
        is_judged = self.for_the_metric is None or output in self.for_the_metric
        return self.metric is not None and is_judged and output not in self.named

    def by_metric(self, outputs: Feed, reference: Feed) -> float:
        assert self.metric is not None
        if self.for_the_metric is not None:
            reference = {name: each for name, each in reference.items() if self.is_by_metric(name)}
        try:
            # It may sort its arrays in place.
            result = self.metric(*copy.deepcopy((outputs, reference)))
            error = float(result)
        except Exception as fault:
            raise OptionError(
                f"The metric must return one number, and fails: {type(fault).__name__}: {fault}"
            ) from fault
        if error < 0 or isinstance(result, bool | np.bool_):
            raise OptionError(f"The metric must return an error, where 0 is best. Got {result!r}.")
        return math.inf if math.isnan(error) else error


def default_tolerances(usual: float) -> Tolerances:
    """For a bundle whose coarsest format has that default tolerance."""
    bits = {each.tolerance: count for each, count in _MANTISSA_BITS.items()}.get(usual)
    return Tolerances(usual, usual=usual, mantissa_bits=bits)


def tolerances_by_logits(usual: float, decoder: DecoderEntry | None) -> Tolerances | None:
    """A decoder's default in 16 bits or fewer. Relative errors say little of its probabilities."""
    bits = {each.tolerance: each.bits for each in NumberFormat}.get(usual, 32)
    if not (decoder and decoder.logits and bits in _MOST_DIVERGENCE):
        return None
    return replace(
        default_tolerances(usual),
        rest=_MOST_DIVERGENCE[bits],
        metric=BuiltInMetric("kl", _FEWEST_TOKENS),
        for_the_metric=frozenset([decoder.logits]),
        unjudged=frozenset([*decoder.carried, *decoder.first_step]),
    )


def stored_tolerances(
    manifest: Manifest, metric: object, has_own_tolerance: bool = False
) -> Tolerances:
    """Those that a bundle was compiled with. A `metric` that is given replaces the stored one."""
    by_logits = tolerances_by_logits(manifest.default_tolerance, manifest.decoder)
    if by_logits and manifest.is_judged_by_logits and metric is None and not has_own_tolerance:
        return by_logits
    given = manifest.metric if metric is None else metric
    read = None if given is None else read_metric("metric", given)
    # The tolerance of one metric says nothing of another. A user's own is not stored by name.
    is_the_same = (
        read and (read.name if isinstance(read, BuiltInMetric) else None) == manifest.metric
    )
    return Tolerances(
        rest=(manifest.metric_tolerance if is_the_same else None) or manifest.tolerance,
        named=manifest.output_tolerances,
        usual=manifest.default_tolerance,
        mantissa_bits=manifest.mantissa_bits,
    ).with_metric(read, manifest.outputs)
