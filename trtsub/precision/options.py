from collections.abc import Mapping
from dataclasses import dataclass

from trtsub.precision.observers import Observer


@dataclass(frozen=True)
class PrecisionOptions:
    """The options of a compile that bear on precision."""

    rules: str = "default"
    precision: str = "fp32"
    # By a glob of output names.
    tolerance: Mapping[str, float] | None = None
    fp32_nodes: tuple[str, ...] = ()
    fp32_tensors: tuple[str, ...] = ()
    white_ops: tuple[str, ...] = ()
    black_ops: tuple[str, ...] = ()
    weight_only: bool = False
    observer: Observer | None = None
    # The threshold of each activation, as read from the file.
    scales: Mapping[str, float] | None = None
