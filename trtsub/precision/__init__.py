"""Mixed precision and quantization, written into the graph."""

from trtsub.precision.half.lists import MixedPrecisionLists
from trtsub.precision.quantization.histograms import LeastSquaredError, Percentile
from trtsub.precision.quantization.observers import (
    AbsMax,
    ChannelWiseAbsMax,
    MovingAverageAbsMax,
    Observer,
    OutputScale,
    RangeAbsMax,
)

__all__ = [
    "AbsMax",
    "ChannelWiseAbsMax",
    "LeastSquaredError",
    "MixedPrecisionLists",
    "MovingAverageAbsMax",
    "Observer",
    "OutputScale",
    "Percentile",
    "RangeAbsMax",
]
