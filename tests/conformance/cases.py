"""Takes ONNX's node tests through compile and run."""

import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import trtsub
from tests.network import Untranslated, parsed_session
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks import simulation
from trtsub.checks.reference import stored_graphs
from trtsub.report.text import flattened
from trtsub.runtime.fallbacks import OVERFLOW, UNSAFE_VALUES, Refused
from trtsub.values import is_finite

# A few tests ask for none, which ONNX Runtime misses by a hair. This keeps them in the run.
_USUAL_ATOL = 1e-7
# The expected values are rounded once, and a network in fp16 rounds at every layer.
_HALF_ATOL = 1e-3


@dataclass
class Result:
    name: str
    ops: list
    # Empty if the bundle, its engines' ONNX and their parsed networks all gave the expected values.
    failure: str = ""
    offloaded: bool = False
    has_engines: bool = False
    # Whether those networks were computed, and were right.
    parsed: bool = False
    converters: list = field(default_factory=list)
    reasons: list = field(default_factory=list)


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases()}


def check(name, backend="auto", on_plans=False):
    """None if ONNX Runtime does not pass the case itself. `on_plans` allows no fallback."""
    case = all_cases()[name]
    inputs, expected = ([_plain(each) for each in side] for side in case.data_sets[0])
    feed = {info.name: value for info, value in zip(case.model.graph.input, inputs, strict=False)}

    def run(session, half_atol=0):
        try:
            _assert_close(session.run(None, feed), expected, case, half_atol)
        except Refused as refusal:
            # A case's own NaN or infinity may be left to the fallback.
            if refusal.cause not in (OVERFLOW, UNSAFE_VALUES) or all(
                map(is_finite, (*inputs, *expected))
            ):
                raise

    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        run(onnxruntime.InferenceSession(case.model.SerializeToString(), options))
    except Exception:
        return None
    result = Result(name, [node.op_type for node in case.model.graph.node])
    with tempfile.TemporaryDirectory() as folder:
        path, stage = Path(folder, "case.trtsub"), ""
        try:
            report = trtsub.compile(
                case.model, path, backend=backend, samples=[feed], offload="all", cache_dir=False
            )
            summary = report.to_dict()
            nodes = [node for each in flattened(summary["segments"]) for node in each["nodes"]]
            result.reasons = [node["reason"] for node in nodes if node["reason"]]
            result.converters = [name for node in nodes for name in node["converters"]]
            result.has_engines = bool(summary["engines"])
            result.offloaded = result.has_engines and not result.reasons
            with trtsub.load(path, fallback="error" if on_plans else "silent") as session:
                run(session, _HALF_ATOL if on_plans else 0)
            if on_plans:
                return result
            # The source as it is. The parsed network, below, is what rounds at every layer.
            with mock.patch.object(
                stored_graphs, "with_explicit_rounding", lambda graph, fused: graph
            ):
                run(simulation.simulated_session(Bundle(path), Cpu(threads=1)))
            if result.has_engines:
                stage = "As parsed: "
                with suppress(Untranslated), parsed_session(path) as session:
                    run(session, _HALF_ATOL)
                    result.parsed = True
        except Exception as error:
            result.failure = f"{stage}{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return result


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _assert_close(got, wanted, case, half_atol):
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            _assert_close(*pair, case, half_atol)
    elif wanted is None:
        assert got is None
    elif np.asarray(wanted).dtype.kind in "OU":
        np.testing.assert_array_equal(got, wanted)
    else:
        least = half_atol if np.asarray(wanted).dtype == np.float16 else 0
        atol = max(case.atol, _USUAL_ATOL, least)
        np.testing.assert_allclose(got, wanted, case.rtol, atol, strict=True)
