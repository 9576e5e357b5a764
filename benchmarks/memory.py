"""Resident memory, each time in a new process that imports only what it needs."""

import subprocess
import sys

_START = "import numpy as np, psutil; resident = lambda: psutil.Process().memory_info().rss"
_BARE = """
from trtsub.backends.openvino.library import AS_WRITTEN, load_openvino
request = load_openvino().Core().compile_model({path!r}, "CPU", AS_WRITTEN).create_infer_request()
request.infer([np.ones((1, 3, 224, 224), np.float32)])
print(resident())"""
_OURS = """
import trtsub
session = trtsub.load({path!r}, fallback="error")
session.run(None, {{"pixel_values": np.ones((1, 3, 224, 224), np.float32)}})
print(resident())"""
_VARYING = """
import trtsub
session, lengths = trtsub.load({path!r}, fallback="error"), np.random.default_rng(0)
for number in range(1, 10_001):
    ids = np.ones((lengths.integers(1, 3), lengths.integers(1, 25)), np.int64)
    session.run(None, dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ids))
    if number in (1000, 10_000):
        print(resident())"""


def _measure(program, path):
    command = [sys.executable, "-c", _START + program.format(path=str(path))]
    return [int(line) for line in subprocess.check_output(command).split()]


def resnet_bytes(model, bundle):
    """With trtsub, and with the bare engine."""
    return *_measure(_OURS, bundle), *_measure(_BARE, model)


def minilm_bytes(bundle):
    """After 1,000 requests of varying shape, and after 10,000."""
    return _measure(_VARYING, bundle)
