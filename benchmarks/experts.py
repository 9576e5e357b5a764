"""The bytes that a mixture of experts moves on TensorRT-RTX, over those of the chosen experts.

python -m benchmarks.experts
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import trtsub
from benchmarks import traffic
from benchmarks.measure import show
from tests.support import model, normal, segments

EXPERTS, CHOSEN, WIDTH, TARGET = 16, 2, 1024, 3.5


def _mixture(bits):
    shapes, weights = {"a": (EXPERTS, 2 * WIDTH, WIDTH), "b": (EXPERTS, WIDTH, WIDTH)}, {}
    for name, shape in shapes.items():
        if bits:
            size = *shape[:2], WIDTH * bits // 8
            weights[name] = np.random.default_rng(0).integers(0, 256, size, np.uint8)
            weights[f"of_{name}"] = normal(*shape[:2], WIDTH // 32) / 200
        else:
            weights[name] = normal(*shape) / 32
    attributes = f'k = {CHOSEN}, activation_type = "swiglu", swiglu_fusion = 1'
    op = f"MoE<{attributes}>(x, scores, a, , b)"
    if bits:
        op = f"QMoE<{attributes}, block_size = 32>(x, scores, a, of_a, , b, of_b)"
    ports = f"(float[n,{WIDTH}] x, float[n,{EXPERTS}] scores) => (float[n,{WIDTH}] y)"
    return model(f"{ports} {{ y = com.microsoft.{op} }}", **weights)


def main():
    rows, chosen_in_fp16 = [], CHOSEN * 3 * WIDTH * WIDTH * 2
    options = {"backend": "tensorrt-rtx", "target": "8.9", "precision": "fp16", "cache_dir": False}
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        for name, bits in ("MoE", 0), ("QMoE, 4 bits", 4):
            for tokens in 1, 64:
                dims = {"n": (1, tokens, 64)}
                report = trtsub.compile(_mixture(bits), bundle, dims=dims, **options)
                (engine,) = segments(report)
                moved = traffic.of_an_engine(bundle, engine).moved
                size = (bundle / engine["plan"]).stat().st_size
                rows.append((name, tokens, round(moved / chosen_in_fp16, 2), round(size / 1e6)))
    title = f"{CHOSEN} of {EXPERTS} experts. Bytes are estimates, and no times."
    show(title, ("Op", "Tokens", f"Over {CHOSEN} experts in fp16", "MB of plan"), rows)
    return rows[0][2] > TARGET


if __name__ == "__main__":
    sys.exit(main())
