"""Finds each activation's threshold, from a stream of values, or from a saved file."""

import copy
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.errors import OptionError, choose
from trtsub.options.precision import NumberFormat
from trtsub.options.readers import path_of
from trtsub.precision.quantization.histograms import LeastSquaredError, Percentile
from trtsub.precision.quantization.observers import (
    AbsMax,
    ChannelWiseAbsMax,
    MovingAverageAbsMax,
    Observer,
    RangeAbsMax,
)
from trtsub.shapes.ranges.samples import Samples
from trtsub.store.files import replacing
from trtsub.values import Value

OBSERVERS: dict[str, type[Observer]] = {
    "mse": LeastSquaredError,
    "percentile": Percentile,
    "abs_max": AbsMax,
    "range_abs_max": RangeAbsMax,
    "moving_average_abs_max": MovingAverageAbsMax,
    "channel_wise_abs_max": ChannelWiseAbsMax,
}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_KEY = "thresholds"
_log = logging.getLogger("trtsub")


def usual_observer(quantized: NumberFormat | None) -> str:
    # fp8 is coarse near its top and fine near zero, so clipping gains it nothing.
    return "range_abs_max" if quantized is NumberFormat.FP8 else "mse"


def unknown_tensors(
    names: Iterable[str], known: Mapping[str, float], has_samples: bool
) -> list[str]:
    unknown = [name for name in dict.fromkeys(names) if name not in known]
    if unknown and not has_samples:
        lacking = f"The scales lack '{unknown[0]}'" if known else "The activations have no scales"
        raise OptionError(f"{lacking}. Give samples to calibrate on, or choose weight_only.")
    return unknown


def read_observer(option: str, value: Any, bits: int = 8) -> Observer:
    """The observer that each activation gets a copy of."""
    if not isinstance(value, Observer):
        value = OBSERVERS[choose(option, str(value).replace("-", "_"), OBSERVERS)](bits)
    if isinstance(value, ChannelWiseAbsMax):
        raise OptionError(
            "channel_wise_abs_max is for weights, which always get it. "
            "An activation has one scale, so choose another observer."
        )
    if value.frozen or value.bit_length != bits:
        raise OptionError(f"To calibrate, the observer must not be frozen, and have {bits} bits.")
    return value  # type: ignore[no-any-return]


def calibrate(
    observer: Observer, names: Iterable[str], batches: Iterable[Mapping[str, Value]]
) -> dict[str, float]:
    """The threshold of each named tensor. It holds only one sample's tensors at a time."""
    observers = {name: copy.deepcopy(observer) for name in names}
    for number, tensors in enumerate(batches):
        for name, each in observers.items():
            try:
                each.observe(tensors[name])
            except OptionError:
                raise OptionError(
                    f"Tensor '{name}' holds NaN or infinity on sample {number}, so it has no scale."
                ) from None
    return {name: float(each.threshold or 0) for name, each in observers.items()}


def with_progress(samples: Samples) -> Iterator[dict[str, Any]]:
    """Each sample, with the progress logged."""
    for number, feed in enumerate(samples):
        _log.info("Calibrating: sample %d of %d", number + 1, len(samples))
        refuse_nan(number, feed)
        yield feed


def refuse_nan(number: int, sample: Mapping[str, Value]) -> None:
    for name, values in sample.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and np.isnan(values).any():
            raise OptionError(f"Sample {number} holds NaN in '{name}'.")


def read_scales(option: str, value: Any) -> dict[str, float]:
    path = path_of(option, value)
    try:
        thresholds = json.loads(path.read_bytes())[_KEY].items()
    except OSError as error:
        raise OptionError(f"Cannot read the scales '{path}': {error.strerror}.") from error
    except ValueError as error:
        raise OptionError(f"The scales '{path}' are not JSON: {error}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise OptionError(f"The scales '{path}' lack the object \"{_KEY}\".") from error
    for name, threshold in thresholds:
        if type(threshold) not in (int, float) or not 0 <= threshold <= _LARGEST_FLOAT32:
            raise OptionError(
                f"The scales '{path}' give '{name}' {threshold!r}, not a number from 0 to 3e38."
            )
    return dict(thresholds)


def scales_destination(option: str, value: Any) -> Path:
    path = path_of(option, value)
    if path.exists() and path.suffix.lower() != ".json":
        raise OptionError(f"{option} would overwrite '{path}', which is no .json file.")
    return path


def save_scales(path: Path, thresholds: Mapping[str, float]) -> None:
    try:
        with replacing(path) as draft:
            draft.write_text(json.dumps({_KEY: thresholds}, indent=1) + "\n")
    except OSError as error:
        raise OptionError(f"Cannot write the scales '{path}': {error.strerror}.") from error
