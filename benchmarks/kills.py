"""Kills compiles at random moments, and checks the bundle and the cache after each."""

import random
import subprocess
import sys
import time

import numpy as np
import onnx

import trtsub

_GRAPH = """<ir_version: 9, opset_import: ["": 18]>
g (float[1,512] x) => (float[1,512] y) { a = MatMul(x, w)  c = Floor(a)  y = MatMul(c, w) }"""
# It compiles one model after another, so that a kill lands in a compile, and not in the imports.
_COMPILER = """
import sys, trtsub
from benchmarks.kills import OPTIONS, scaled
for factor in range(int(sys.argv[2]), 10**6):
    trtsub.compile(scaled(factor), sys.argv[1] + "/bundle", cache_dir=sys.argv[1], **OPTIONS)
    print(flush=True)"""
OPTIONS = {"backend": "openvino", "cpu_ops": "Floor", "offload": "all"}


def scaled(factor):
    model = onnx.parser.parse_model(_GRAPH)
    model.model_version = factor
    weight = np.eye(512, dtype=np.float32) * factor
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def _factor_if_right(bundle):
    with trtsub.load(bundle, fallback="error") as session:
        factor = session.get_modelmeta().version
        (y,) = session.run(None, {"x": np.ones((1, 512), np.float32)})
    return factor if (y == factor**2).all() else None


def wrong_after_kills(folder, count):
    chance, wrong, factor = random.Random(0), 0, 1
    for _ in range(count):
        command = [sys.executable, "-c", _COMPILER, folder, str(factor)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as compiler:
            compiler.stdout.readline()
            time.sleep(chance.uniform(0, 0.25))
            compiler.kill()
        left = _factor_if_right(folder / "bundle")
        # The compile that was killed is made again, from whatever it left in the cache.
        factor = (left or factor) + 1
        trtsub.compile(scaled(factor), folder / "bundle", cache_dir=folder, **OPTIONS)
        wrong += left is None or _factor_if_right(folder / "bundle") != factor
    return wrong
