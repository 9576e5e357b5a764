"""Bounds the memory that OpenVINO 2026.5 keeps for the shapes that it has seen.

It compiles kernels for each new shape, and holds them in two caches: one for each engine, and
oneDNN's for the whole process. Left alone, they grow to a gigabyte for a model of a few kilobytes.
"""

import math
import os
import threading
from typing import Any

import numpy as np

# Of each kind, in one engine. PP-OCRv4 rec needs the most, to keep its kernels for 40 widths.
_FEWEST_KERNELS, _MOST_KERNELS = 64, 2560
# The root of the size of a plan with next to no weights.
_OF_AN_EMPTY_PLAN = 256
_SHARED_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_first_runtime = threading.Lock()


def own_cache_setting(plan_bytes: int) -> dict[str, str]:
    """A larger model has more kernels for each shape, but far from in proportion to its weights."""
    count = min(max(math.isqrt(plan_bytes) - _OF_AN_EMPTY_PLAN, _FEWEST_KERNELS), _MOST_KERNELS)
    return {"CPU_RUNTIME_CACHE_CAPACITY": str(count)}


def bound_the_shared_cache(core: Any, openvino: Any) -> None:
    """oneDNN reads its capacity from the environment, once, when it makes its first kernel.

    The variable is set only for that moment, since PyTorch's own oneDNN would read it too.
    """
    if _SHARED_CAPACITY in os.environ or not _first_runtime.acquire(blocking=False):
        return
    ops = openvino.opset13
    x = ops.parameter([2, 2], np.float32)
    softmax = openvino.Model([ops.softmax(x, 0)], [x])
    os.environ[_SHARED_CAPACITY] = str(_FEWEST_KERNELS)
    try:
        core.compile_model(softmax, "CPU", {"NUM_STREAMS": 0, "SNIPPETS_MODE": "DISABLE"})
    finally:
        del os.environ[_SHARED_CAPACITY]
