"""Mixed precision and quantization, written into the graph."""

from trtsub.precision.histograms import LeastSquaredError, Percentile
from trtsub.precision.lists import MixedPrecisionLists
from trtsub.precision.observers import (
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
