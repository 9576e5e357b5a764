"""Which GPUs have which types, and which of them TensorRT-RTX builds for."""

from collections.abc import Iterable
from typing import Any

from trtsub.backends.cuda.hosts import how_to_get_standard
from trtsub.options.precision import NumberFormat

# Data-centre cards that standard TensorRT builds for: Hopper and Blackwell.
STANDARD_ONLY = "sm90", "sm100", "sm103"
_FIRST_WITH = {NumberFormat.BF16: 80, NumberFormat.FP8: 89, NumberFormat.INT4: 80}


def missing_types(target: str, formats: Iterable[NumberFormat]) -> dict[NumberFormat, str]:
    """For each of the formats that a target such as "sm86" lacks, the first that has it."""
    return {
        part: f"{first / 10:.1f}"
        for part in formats
        if int(target.removeprefix("sm")) < (first := _FIRST_WITH.get(part, 0))
    }


def rtx_targets(trt: Any) -> list[str]:
    return [name.lower() for name in trt.ComputeCapability.__members__ if name.startswith("SM")]


def advice_without_a_target(trt: Any, target: str) -> str:
    """For a GPU that TensorRT-RTX has no target for, such as an H100. Otherwise ""."""
    if target in rtx_targets(trt):
        return ""
    return (
        f"TensorRT-RTX has no target for compute capability {int(target[2:]) / 10:.1f}. Standard "
        f"TensorRT builds on such a card. {how_to_get_standard()} A build machine "
        "with no GPU can compile without a target, and `trtsub rebuild` on the card then makes "
        "its plans."
    )
