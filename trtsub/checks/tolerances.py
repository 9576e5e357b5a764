"""How far each output may be off, for `verify` and for the accuracy guard."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trtsub.errors import OptionError, listing, suggestion
from trtsub.graph.patterns import matching_glob
from trtsub.settings import many, positive_number

# From the outputs and the original's, both by name, to one error.
Metric = Callable[[dict[str, Any], dict[str, Any]], float]
_REST = "*"


def read_tolerance(option: str, value: Any) -> dict[str, float]:
    """By glob, from a number, a mapping, or the command line's NAME=NUMBER."""
    if not isinstance(value, Mapping):
        parts = (e.rpartition("=") if isinstance(e, str) else ("", "", e) for e in many(value))
        value = {glob: number for glob, _, number in parts}
    return {str(glob).strip() or _REST: positive_number(option, n) for glob, n in value.items()}


def read_metric(option: str, value: Any) -> Any:
    if not callable(value):
        raise OptionError(f"{option} is a function of (outputs, reference). Got {value!r}.")
    return value


@dataclass(frozen=True)
class Tolerances:
    """A metric judges the outputs that are not `named`, and is held to the `rest`."""

    rest: float
    named: dict[str, float]
    metric: Metric | None = None

    @staticmethod
    def resolve(
        globs: Mapping[str, float], outputs: Collection[str], default: float, metric: Metric | None
    ) -> "Tolerances":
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
        return Tolerances(globs.get(_REST, default), named, metric)

    def of(self, output: str) -> float:
        return self.named.get(output, self.rest)

    def is_by_metric(self, output: str) -> bool:
        return self.metric is not None and output not in self.named

    def measure(self, outputs: dict[str, Any], reference: dict[str, Any]) -> float:
        assert self.metric is not None
        try:
            error = float(self.metric(dict(outputs), dict(reference)))
        except Exception as fault:
            raise OptionError(
                f"The metric must return one number, and fails: {type(fault).__name__}: {fault}"
            ) from fault
        return math.inf if math.isnan(error) else error
