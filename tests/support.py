"""Test graphs as ONNX text, and the questions that tests ask of a report."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

# Under `trtsub exec`, the name in the package is the drop-in session.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from trtsub.report.text import flattened

# `make floors` runs the tests on 1.30, which lacks the newest opsets and attributes.
IS_RECENT_ONNX_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32)
# The names of the nodes that tell the runtime of a request that an engine gets wrong start so.
WATCHES = "trtsub/overflow", "trtsub/unsafe"


def model(text, opset=18, **weights):
    """`text` is a graph, from its inputs on. Keyword arguments become initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "custom": 1'
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    for name, array in weights.items():
        parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for node in parsed.graph.node:
        node.name = node.name or next(filter(None, node.output))
    return parsed


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def random_feed(proto, seed=0, **sizes):
    """`sizes` gives the named dimensions."""
    generator, feed = np.random.default_rng(seed), {}
    for info in proto.graph.input:
        tensor = info.type.tensor_type
        shape = [
            sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim
        ]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        high = {"uint8": 256, "bool": 2}.get(dtype.name, 4)
        drawn = (
            generator.standard_normal(shape)
            if dtype.kind == "f"
            else generator.integers(0, high, shape)
        )
        feed[info.name] = np.array(drawn, dtype)
    return feed


def reference(proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return InferenceSession(proto.SerializeToString(), options).run(None, feed)


def assert_same(outputs, expected, tolerance=1e-4):
    for got, wanted in zip(outputs, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(got, wanted, tolerance)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def segments(report):
    return list(flattened(report.to_dict()["segments"]))


def layout(report):
    """Each segment's kind and node names, as in ["engine: a b", "cpu: c"]."""
    return [
        f"{s['kind']}: {' '.join(n['name'] for n in s['nodes'])}".strip() for s in segments(report)
    ]


def cpu_reasons(report):
    return {n["name"]: n["reason"] for s in segments(report) for n in s["nodes"] if n["reason"]}


def engine_count(report):
    return report.to_dict()["engines"]


def source_ops(bundle, segment="engine_0"):
    """Without the nodes that watch for an overflow or a NaN."""
    source = onnx.load(bundle / f"{segment}.onnx", load_external_data=False)
    return [n.op_type for n in source.graph.node if not n.name.startswith(WATCHES)]


def runs(session):
    """Each engine segment's engine runs and CPU runs."""
    stats = session.stats().items()
    return {n: (s["engine_runs"], s["cpu_runs"]) for n, s in stats if s["kind"] == "engine"}


def kernels(report):
    """Those of the only engine."""
    (engine,) = [each for each in segments(report) if each["kind"] == "engine"]
    return engine["kernels"]


def complaints(report):
    """Its warnings, without the advice that any decoder gets."""
    return [each for each in report.to_dict()["warnings"] if "Give --context" not in each]
