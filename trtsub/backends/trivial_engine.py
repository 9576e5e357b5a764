"""An engine of one Relu. If even that fails, the machine is at fault, and no node of a model."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from trtsub.backends.failures import FailureKind
from trtsub.backends.protocol import Backend, Job, Outcome
from trtsub.backends.runtime_protocol import RunSettings, Wiring

if TYPE_CHECKING:
    import onnx

_WIRING = Wiring(("x",), {"y": "float32"}, frozenset("y"), frozenset("y"))


def trivial_model() -> "onnx.ModelProto":
    # Late, because the worker imports this module too, and seldom needs onnx.
    import onnx

    graph = "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')


def trivial_job(plan: Path) -> Job:
    shapes = {"x": ((1, 4), (1, 4), (1, 4))}
    return Job(trivial_model().SerializeToString(), plan.parent, shapes, {}, plan)


def run_trivial_engine(backend: Backend, settings: RunSettings, plan: Path) -> Outcome:
    import numpy as np

    with contextlib.closing(backend.runtime(settings)) as runtime:
        engine = runtime.load(plan.read_bytes())
        with contextlib.closing(runtime.lane()) as lane, lane:
            runner = lane.runner(engine, _WIRING)
            runner.send([np.array([[-1, 2, -3, 4]], np.float32)], 0)
            runner.launch()
            result = lane.to_host(runner.collect()[0]).tolist()
    if result != [[0, 2, 0, 4]]:
        return Outcome(f"it gives {result} for [[-1, 2, -3, 4]]", FailureKind.WRONG)
    return Outcome()
