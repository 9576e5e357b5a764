"""Takes ONNX's node tests through compile and run."""

import tempfile
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import trtsub
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import simulated_session
from trtsub.cpu import Cpu
from trtsub.report.text import flattened

# A few tests ask for none, which ONNX Runtime misses by a hair. This keeps them in the run.
_USUAL_ATOL = 1e-7


@dataclass
class Result:
    name: str
    ops: list
    # Empty if the bundle and its engines' ONNX both gave the expected values.
    failure: str = ""
    offloaded: bool = False
    converters: list = field(default_factory=list)
    reasons: list = field(default_factory=list)


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases()}


def check(name, backend="auto"):
    """None if ONNX Runtime does not pass the case itself."""
    case = all_cases()[name]
    inputs, expected = ([_plain(each) for each in side] for side in case.data_sets[0])
    feed = {info.name: value for info, value in zip(case.model.graph.input, inputs, strict=False)}

    def run(session):
        _assert_close(session.run(None, feed), expected, case)

    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        run(onnxruntime.InferenceSession(case.model.SerializeToString(), options))
    except Exception:
        return None
    result = Result(name, [node.op_type for node in case.model.graph.node])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.trtsub")
        try:
            report = trtsub.compile(
                case.model, path, backend=backend, samples=[feed], offload="all", cache_dir=False
            )
            summary = report.to_dict()
            nodes = [node for each in flattened(summary["segments"]) for node in each["nodes"]]
            result.reasons = [node["reason"] for node in nodes if node["reason"]]
            result.converters = [name for node in nodes for name in node["converters"]]
            result.offloaded = bool(summary["engines"]) and not result.reasons
            with trtsub.load(path, fallback="silent") as session:
                run(session)
            run(simulated_session(Bundle(path), Cpu(threads=1)))
        except Exception as error:
            result.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return result


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _assert_close(got, wanted, case):
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            _assert_close(*pair, case)
    elif wanted is None:
        assert got is None
    elif np.asarray(wanted).dtype.kind in "OU":
        np.testing.assert_array_equal(got, wanted)
    else:
        np.testing.assert_allclose(got, wanted, case.rtol, max(case.atol, _USUAL_ATOL), strict=True)
