"""Latency on OpenVINO engines, and the runtime's own overhead, as ratios from interleaved runs."""

import statistics
from functools import partial

import numpy as np
import onnx
import onnxruntime

import trtsub
from benchmarks import real_inputs as real
from benchmarks.zoo import MODELS
from trtsub.backends.openvino.library import AS_WRITTEN, load_openvino
from trtsub.profiling.benchmark import race

FP32_MODELS = "resnet", "minilm", "ocr-det", "ocr-rec", "piper", "whisper-encoder"


def medians(contenders, seconds=3):
    taken = race(contenders, seconds, warmup=3)
    return {name: statistics.median(times) for name, times in taken.items()}


def typical_feed(name):
    return real.tokens(real.SENTENCES[1], 128) if name == "minilm" else MODELS[name].feeds()[0]


def on_openvino(model, bundle, load_options=None, **options):
    trtsub.compile(model, bundle, backend="openvino", cache_dir=False, **options)
    return trtsub.load(bundle, fallback="error", **(load_options or {}))


def bare_openvino(path):
    return load_openvino().Core().compile_model(path, "CPU", AS_WRITTEN).create_infer_request()


def fp32_latency(name, bundle):
    """Seconds for trtsub, ONNX Runtime and bare OpenVINO."""
    path, feed = MODELS[name].path(), typical_feed(name)
    with on_openvino(path, bundle, **MODELS[name].options()) as session:
        return medians(
            {
                "trtsub": partial(session.run, None, feed),
                "ort": partial(onnxruntime.InferenceSession(path).run, None, feed),
                "bare": partial(bare_openvino(path).infer, feed, share_inputs=True),
            }
        )


def with_an_op_that_openvino_lacks(path):
    """Scales the middle Conv's output by the determinant of a matrix that it depends on: 1."""
    model = onnx.load(path)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    middle = convolutions[len(convolutions) // 2]
    result, middle.output[0] = middle.output[0], "before"
    steps = (
        "mean = ReduceMean<keepdims = 0>(before)",
        "corner = Mul(mean, upper)",
        "triangle = Add(corner, unit)",
        "one = Det(triangle)",
        "after = Mul(before, one)",
    )
    nodes = [onnx.parser.parse_node(step) for step in steps]
    nodes[-1].output[0] = result
    position = list(model.graph.node).index(middle) + 1
    for node in reversed(nodes):
        model.graph.node.insert(position, node)
    for name, array in {"upper": [[0, 1], [0, 0]], "unit": np.eye(2)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def hybrid_speedup(bundle):
    detector = MODELS["ocr-det"]
    model, feed = with_an_op_that_openvino_lacks(detector.path()), typical_feed("ocr-det")
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    with on_openvino(model, bundle, shapes=detector.shapes, samples=[feed]) as session:
        taken = medians(
            {"trtsub": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
        )
    return taken["ort"] / taken["trtsub"]


def overhead_per_step(bundle, steps=20):
    """Seconds above the same sessions and engines, called by hand on shared arrays."""
    lines = " ".join(f"t{n + 1} = {'Cos' if n % 2 else 'Tanh'}(t{n})" for n in range(steps))
    graph = f"g (float[8] t0) => (float[8] t{steps}) {{ {lines} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    x = np.ones(8, np.float32)
    with on_openvino(
        model, bundle, {"threads": 1, "concurrency": 1}, cpu_ops="Cos", offload="all"
    ) as session:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        core, tensor = load_openvino().Core(), load_openvino().Tensor
        config = AS_WRITTEN | {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        pairs = [
            (
                core.compile_model(
                    bundle / f"engine_{n}.onnx", "CPU", config
                ).create_infer_request(),
                onnxruntime.InferenceSession(bundle / f"cpu_{n}.onnx", options),
                f"t{2 * n + 1}",
            )
            for n in range(steps // 2)
        ]

        def by_hand():
            value = x
            for request, cpu, name in pairs:
                request.set_input_tensor(tensor(value, shared_memory=True))
                (value,) = request.infer(share_outputs=True).to_tuple()
                (value,) = cpu.run(None, {name: value})
            return value

        np.testing.assert_allclose(by_hand(), session.run(None, {"t0": x})[0], rtol=1e-5)
        taken = medians({"trtsub": partial(session.run, None, {"t0": x}), "hand": by_hand})
    return (taken["trtsub"] - taken["hand"]) / steps, taken["trtsub"] / taken["hand"]
