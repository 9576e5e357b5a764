"""Finds out whether joining requests would let one caller's rows change another's answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.bundle.manifest import REFERENCE_FILE, Manifest
from trtsub.bundle.reading import Bundle
from trtsub.checks.compare.comparison import Mismatch, compare, plain_error
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.reference.original import Case, Original
from trtsub.errors import OptionError, RequestError
from trtsub.options.precision import Precision
from trtsub.options.readers import library_paths
from trtsub.output_error import Measure
from trtsub.requests.feeds import made_up
from trtsub.serving.batching import port_without_a_batch_axis
from trtsub.values import Feed

# Each try has rows of these sizes. Large ones move a shared mean, maximum or scale the most.
_SIZES = (1, 100), (1, -100), (-1, 3), (1, 1), (1, 0)
# With the same shapes the same kernels run, so a row's own result hardly moves at all.
_UNCHANGED = Measure(1e-5, atol=1e-7)


def why_not_to_join(bundle: Bundle, op_libraries: Any) -> str:
    """Or "". It runs made-up rows on the original model: alone, and beside other rows."""
    if port := port_without_a_batch_axis(bundle.manifest):
        return f"'{port.name}' has no dynamic first axis"
    cpu = Cpu(op_libraries=library_paths("op_libraries", op_libraries))
    original = Original(bundle.read(REFERENCE_FILE), bundle.path, cpu)
    failure: Exception | None = None
    has_run = False
    try:
        for one, other in _pairs_of_rows(bundle.manifest):
            try:
                if name := next(_mixed_outputs(original, one, other), None):
                    return f"a row of '{name}' depends on the other rows, or on their number"
                has_run = True
            except RequestError as error:
                failure = error
    except OptionError as error:
        failure = error
    why = str(failure).rstrip(".")
    return "" if has_run else f"no made-up request shows whether its rows mix ({why})"


def _pairs_of_rows(manifest: Manifest) -> Iterator[tuple[Feed, Feed]]:
    usual, random = made_up(manifest.inputs, manifest.opt_points), np.random.default_rng(0)

    def row(size: int) -> Feed:
        def values(like: Any) -> Any:
            shape = 1, *like.shape[1:]
            if "float" in like.dtype.name:
                return size * random.random(shape)
            # Ones and zeros are valid as most integers. Larger ones may fail, and prove nothing.
            return np.ones(shape) if size == 1 else random.integers(0, max(size, 1) + 1, shape)

        return {name: values(like).astype(like.dtype) for name, like in usual.items()}

    return ((row(one), row(other)) for one, other in _SIZES)


def _mixed_outputs(original: Original, one: Feed, other: Feed) -> Iterator[str]:
    def joined(*rows: Feed) -> Feed:
        return original.run({name: np.concatenate([each[name] for each in rows]) for name in one})

    case = Case(one, original.run(one), is_made_up=True, original=original)
    same = joined(one, one, one)
    for position, beside in enumerate((joined(one, other, other), joined(other, one, other))):
        for name, value in beside.items():
            if np.shape(value)[:1] != (3,):
                yield name
                continue
            row = value[position : position + 1]
            found = compare({name: row}, case, Tolerances(Precision.FP32.tolerance))[name]
            moved = plain_error(row, same[name][position : position + 1], _UNCHANGED)
            if isinstance(found, Mismatch) or (
                moved > _UNCHANGED.tolerance and not case.is_random(name)
            ):
                yield name
