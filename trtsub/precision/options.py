"""The options of a compile that bear on precision."""

from collections.abc import Mapping
from typing import Annotated

from trtsub.options import OptionsModel, read_by
from trtsub.options.precision import Precision, read_precision
from trtsub.options.readers import globs, words, yes_or_no
from trtsub.precision.quantization.calibration import read_observer, read_scales
from trtsub.precision.quantization.observers import Observer


class PrecisionOptions(OptionsModel):
    precision: Annotated[Precision, read_by(read_precision)] = Precision.FP32
    fp32_nodes: Annotated[tuple[str, ...], read_by(globs)] = ()
    fp32_tensors: Annotated[tuple[str, ...], read_by(globs)] = ()
    white_ops: Annotated[tuple[str, ...], read_by(words)] = ()
    black_ops: Annotated[tuple[str, ...], read_by(words)] = ()
    weight_only: Annotated[bool, read_by(yes_or_no)] = False
    observer: Annotated[Observer | None, read_by(read_observer)] = None
    # The threshold of each activation, as read from the file.
    scales: Annotated[Mapping[str, float] | None, read_by(read_scales)] = None
