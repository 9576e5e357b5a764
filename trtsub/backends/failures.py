"""The kinds of failure that a build or a run can have. They decide who is blamed for it."""

import re
from enum import StrEnum

# The words of CUDA, its libraries, TensorRT, OpenVINO and C++ for an allocation that failed.
_NO_MEMORY = re.compile(
    r"(?i:out ?of ?memory|insufficient memory|memory is insufficient"
    r"|failed to allocate|could not be allocated)"
    r"|bad_alloc|ALLOC_FAILED|OUT_OF_MEMORY|cudaErrorMemoryAllocation"
)
_NO_MEMORY_NUMBER = 2
# TensorRT's fused regions name no error, as in "CUDA error 700 launching" and "synchronize failed
# (700)". Its own "Error Code 2" is no number of CUDA's.
_NUMBERED = re.compile(
    r"(?i)\bcuda(?: runtime| driver| initialization failure with)? ?(?:error|status)[ :=(]*(\d+)\b"
    r"|\b(?:synchroniz\w+|launch\w*|cuda\w+) failed[ :]*\((\d+)\)"
)


class FailureKind(StrEnum):
    # The parser or the builder says no, and would say so again.
    REFUSED = "refused"
    # An input of the engine has no range of shapes or values, so it cannot be built.
    NO_RANGE = "no range"
    # The engine builds, but does not compute what it was given.
    WRONG = "wrong"
    # The ONNX that it was given does not compute what the model's nodes do.
    WRONG_ONNX = "wrong onnx"
    # A crash, or an error from the device. It is the engine's own only if it happens again.
    FAULT = "fault"
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"


def cuda_error_numbers(complaint: str) -> set[int]:
    return {int(one or other) for one, other in _NUMBERED.findall(complaint)}


def is_short_of_memory(complaint: str) -> bool:
    return bool(_NO_MEMORY.search(complaint)) or _NO_MEMORY_NUMBER in cuda_error_numbers(complaint)


def kind_of(complaint: str, otherwise: FailureKind) -> FailureKind:
    return FailureKind.OUT_OF_MEMORY if is_short_of_memory(complaint) else otherwise
