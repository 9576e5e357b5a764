"""What only a GPU can tell of fp16: what a product sums in, and whether Relu hides an overflow."""

import contextlib
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import trtsub
from benchmarks import gpu_latency
from tests.support import model, normal, reference
from trtsub.profiling.benchmark import race
from trtsub.runtime.loading import load_for_timing

DEPTHS = 768, 8192
_ROWS = _COLUMNS = 1024
_FORMS = {
    "As TensorRT chooses": "y = MatMul(x, w)",
    # The form that the accuracy guard asks for.
    "With sums in fp32": """a = Cast<to = 1>(x)  b = Cast<to = 1>(w)
        c = MatMul(a, b)  y = Cast<to = 10>(c)""",
}


def _both_forms(depth, folder):
    x, w = normal(_ROWS, depth, dtype=np.float16), normal(depth, _COLUMNS, dtype=np.float16)
    exact, runs = x.astype("f") @ w.astype("f"), {}
    ports = f"(float16[{_ROWS},{depth}] x) => (float16[{_ROWS},{_COLUMNS}] y)"
    # With no precision given, each graph is built with the types that it has.
    options = {"tolerance": "inf", "check": False, "offload": "all"}
    with contextlib.ExitStack() as sessions:
        for number, (label, nodes) in enumerate(_FORMS.items()):
            bundle = folder / str(number)
            trtsub.compile(model(f"{ports} {{ {nodes} }}", w=w), bundle, **options)
            session = sessions.enter_context(load_for_timing(bundle, fallback="error"))
            runs[label] = partial(session.run, None, {"x": x})
        for label, times in race(runs, gpu_latency.SECONDS, warmup=5).items():
            error = np.linalg.norm(runs[label]()[0] - exact) / np.linalg.norm(exact)
            print(f"  {label}: an error of {error:.1e}, in {statistics.median(times) * 1e3:.3f} ms")


def _hides_an_overflow(folder):
    """The first layer's results overflow, so the second gives NaN, which its Relu may lose."""
    proto = model(
        """(float[8,64] x) => (float[8,64] y) {
            a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Relu(c)  y = MatMul(d, w) }""",
        w=normal(64, 64),
    )
    trtsub.compile(proto, folder / "relu", precision="fp16", offload="all")
    feed = {"x": normal(8, 64) * 10_000}
    with trtsub.load(folder / "relu", fallback="silent") as session:
        return not np.allclose(session.run(None, feed), reference(proto, feed), 0.01, 1e4)


def sums():
    """Returns whether an overflow went unnoticed."""
    with tempfile.TemporaryDirectory() as folder:
        for depth in DEPTHS:
            print(f"A product with sums of {depth} terms, from host to host:")
            _both_forms(depth, Path(folder))
        is_hidden = _hides_an_overflow(Path(folder))
    print(f"An overflow between two Relu layers is {'HIDDEN' if is_hidden else 'noticed'}.")
    return is_hidden
