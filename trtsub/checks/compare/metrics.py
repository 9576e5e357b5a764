"""The metrics that can judge a model's outputs in place of their relative error."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.errors import OptionError, suggestion
from trtsub.options.modules import imported, located
from trtsub.requests.feeds import Port
from trtsub.values import Array

# From the outputs and the original's, both by name, to one error.
Metric = Callable[[dict[str, Any], dict[str, Any]], float]


def _cosine(got: Array, wanted: Array) -> float:
    """One minus the cosine of the worst row. Two rows of zeros are equal."""
    is_shown = np.isfinite(wanted) | (got != wanted)
    got, wanted = np.where(is_shown, got, 0), np.where(is_shown, wanted, 0)
    lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
    cosines = np.where(lengths == 0, (got == wanted).all(1), (got * wanted).sum(1) / lengths)
    return float(1 - np.minimum(cosines, 1).min())


def _top1(got: Array, wanted: Array) -> float:
    """The share of rows whose largest value is not one of the original's largest."""
    picked = np.take_along_axis(wanted, got.argmax(1)[:, None], 1)[:, 0]
    return float(np.mean((picked != wanted.max(1)) | np.isnan(got).any(1)))


def _kl(got: Array, wanted: Array) -> float:
    """The mean KL divergence of the rows. Rows that are no probabilities are taken for logits."""
    if (wanted >= 0).all() and np.allclose(wanted.sum(1), 1, atol=1e-2):
        # A probability that has underflowed to 0 would make it infinite.
        got, wanted = (np.log(np.maximum(each, 1e-12)) for each in (got, wanted))
    ours, theirs = (e - np.logaddexp.reduce(e, axis=1, keepdims=True) for e in (got, wanted))
    terms = np.where(np.isneginf(theirs), 0, np.exp(theirs) * (theirs - ours))
    return float(np.maximum(terms.sum(1).mean(), 0))


_BUILT_IN = {"cosine": _cosine, "top1": _top1, "kl": _kl}


@dataclass(frozen=True)
class BuiltInMetric:
    """It takes the last axis of an output for its rows."""

    name: str
    # A request with fewer rows is judged as if the others had no error.
    fewest_rows: int = 1

    def judged(self, outputs: Sequence[Port]) -> frozenset[str]:
        """`cosine` judges every output of real numbers. The others judge the first, as scores."""
        # With one value in a row, every answer would pass.
        names = [
            port.name
            for port in outputs
            if "float" in port.dtype and (port.shape is None or port.shape[-1:] not in ([], [1]))
        ]
        if not names:
            raise OptionError(
                f"The metric {self.name} needs an output of real numbers whose last axis has "
                "several values, and the model has none."
            )
        return frozenset(names if self.name == "cosine" else names[:1])

    def __call__(self, outputs: Mapping[str, Any], reference: Mapping[str, Any]) -> float:
        errors = [0.0]
        for name, wanted in reference.items():
            if outputs[name].shape != wanted.shape:
                return np.inf
            if wanted.size:
                width = wanted.shape[-1]
                rows = (np.asarray(e, float).reshape(-1, width) for e in (outputs[name], wanted))
                with np.errstate(all="ignore"):
                    share = min(1, wanted.size / width / self.fewest_rows)
                    errors.append(_BUILT_IN[self.name](*rows) * share)
        return float(np.max(errors))


@dataclass(frozen=True)
class ImportedMetric:
    """A user's function that goes by its name, so that any process can load it."""

    # A module's name, or a file's whole path.
    module: str
    function: str

    def __str__(self) -> str:
        return f"{self.module}:{self.function}"

    def __call__(self, outputs: dict[str, Any], reference: dict[str, Any]) -> float:
        return _loaded(self)(outputs, reference)


@cache
def _loaded(metric: ImportedMetric) -> Metric:
    try:
        names = imported(metric.module)
    except Exception as error:
        raise OptionError(
            f"The metric's module '{metric.module}' does not load: {type(error).__name__}: {error}"
        ) from error
    if not callable(function := names.get(metric.function)):
        raise OptionError(
            f"'{metric.module}' has no function '{metric.function}'."
            f"{suggestion(metric.function, names)}"
        )
    return function  # type: ignore[no-any-return]


def read_metric(option: str, value: Any, folder: Path = Path()) -> Metric:
    """A file is looked for in `folder`."""
    if callable(value):
        return value  # type: ignore[no-any-return]
    typed = str(value).strip()
    module, _, function = (each.strip() for each in typed.rpartition(":"))
    if module and function:
        _loaded(metric := ImportedMetric(located(module, folder), function))
        return metric
    if (name := typed.lower().replace("-", "").replace("_", "")) in _BUILT_IN:
        return BuiltInMetric(name)
    raise OptionError(
        f"{option} is a function of (outputs, reference), 'module:function', or one of "
        f"{', '.join(_BUILT_IN)}. Got {value!r}.{suggestion(typed, _BUILT_IN)}"
    )
