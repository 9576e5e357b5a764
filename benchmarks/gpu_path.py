"""The GPU path: counted on the stand-in, and timed where there is a GPU."""

import numpy as np
import pytest

import trtsub
from benchmarks.zoo import MODELS
from tests import standin
from tests.backends.tensorrt.test_gpu_contract import ADJACENT, LAYER, ROWS
from tests.standin import builds
from trtsub.profiling.benchmark import bench


def _calls_of_a_repeat(model, feed, bundle, **options):
    options |= {"backend": "tensorrt-rtx", "offload": "all", "cache_dir": False}
    with pytest.MonkeyPatch.context() as patch:
        builds.watch(patch, bundle.parent)
        trtsub.compile(model, bundle, **options)
        gpu = standin.install(patch)
        gpu.know(bundle)
        with trtsub.load(bundle, fallback="error", cache_dir=False) as session:
            session.run(None, feed)
            gpu.calls.clear()
            session.run(None, feed)
            return gpu.calls.copy()


def counts(bundle):
    """Allocations and synchronizations of one engine, and host copies between adjacent ones."""
    single = _calls_of_a_repeat(LAYER, {"x": np.ones((4, 8), np.float32)}, bundle, shapes=ROWS)
    feed = {"x": np.ones(64, np.float32), "n": np.array(8, np.float32)}
    pair = _calls_of_a_repeat(ADJACENT, feed, bundle, shape_values={"count": (1, 8, 64)})
    # Two inputs go up. The output comes down, and so does a size, which TensorRT reads on the host.
    return single["allocate"], single["synchronize"], pair["upload"] + pair["download"] - 4


def against_a_bare_loop(bundle):
    """None without a GPU."""
    trtsub.compile(MODELS["resnet"].path(), bundle)
    try:
        results = bench(bundle, fallback="error").to_dict()["results"]
    except trtsub.EngineError:
        return None
    (bare,) = (found for name, found in results.items() if name.startswith("Bare"))
    return 1 / bare["trtsub_speedup"]
