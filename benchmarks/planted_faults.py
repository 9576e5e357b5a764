"""Plants faults in public models, and counts those that the engine check catches.

Each model is compiled once, with no samples. The faulty graphs then take its engine's place, on
ONNX Runtime, so that the check's own requests and comparison judge them without a build for each.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import trtsub
from benchmarks.measure import show
from benchmarks.zoo import MODELS
from trtsub.backends.cpu import Cpu
from trtsub.checks.compare.comparison import Mismatch, plain_error
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.engine_check import compare_closely
from trtsub.checks.reference.original import Original
from trtsub.checks.reference.recording import read_cases
from trtsub.compiler.build.builder import Builder
from trtsub.errors import RequestError
from trtsub.options.precision import Precision
from trtsub.output_error import Measure

NAMES = "minilm gpt2 gpt2-cache resnet vit ocr-det ocr-rec ocr-cls whisper-encoder whisper-decoder"
FAULTS = 20
_LAYERS = "Conv", "Gemm", "LayerNormalization", "MatMul", "Relu", "Softmax"


def after(graph, node, make):
    """Puts the nodes that `make(source, result)` gives after the node."""
    result, node.output[0] = node.output[0], "unfaulted"
    place = list(graph.node).index(node) + 1
    for each in reversed(make("unfaulted", result)):
        graph.node.insert(place, each)


def sign(graph, node, random):
    after(graph, node, lambda source, result: [helper.make_node("Neg", [source], [result])])


def swapped_operands(graph, node, random):
    node.input[0], node.input[1] = node.input[1], node.input[0]


def wrong_axis(graph, node, random):
    del node.attribute[:]
    node.attribute.append(helper.make_attribute("axis", -2))


def five_percent(graph, node, random):
    """In one row or channel: at one index along one of the last axes."""
    axis = -int(random.integers(1, 4))
    numbers = {"axis": axis, "zero": 0, "one": 1, "draw": random.integers(1000)}
    numbers |= {"layout": [-1, *[1] * (-axis - 1)], "gain": np.float32(0.05)}
    graph.initializer.extend(
        numpy_helper.from_array(np.array(v), f"f_{k}") for k, v in numbers.items()
    )

    def nodes(source, result):
        made = helper.make_node
        return [
            made("Shape", [source], ["f_shape"]),
            made("Gather", ["f_shape", "f_axis"], ["f_size"]),
            made("Range", ["f_zero", "f_size", "f_one"], ["f_all"]),
            made("Mod", ["f_draw", "f_size"], ["f_index"]),
            made("Equal", ["f_all", "f_index"], ["f_hit"]),
            made("Cast", ["f_hit"], ["f_flat"], to=TensorProto.FLOAT),
            made("Reshape", ["f_flat", "f_layout"], ["f_mask"]),
            made("Mul", ["f_mask", "f_gain"], ["f_share"]),
            made("Mul", [source, "f_share"], ["f_extra"]),
            made("Add", [source, "f_extra"], [result]),
        ]

    after(graph, node, nodes)


KINDS = [
    (five_percent, _LAYERS),
    (sign, _LAYERS),
    (five_percent, _LAYERS),
    (swapped_operands, ("Concat", "Div", "Sub")),
    (wrong_axis, ("Softmax",)),
]


def faulty_models(model, random):
    while True:
        for plant, ops in KINDS:
            proto = onnx.load_from_string(model)
            if nodes := [node for node in proto.graph.node if node.op_type in ops]:
                plant(proto.graph, nodes[random.integers(len(nodes))], random)
                yield plant.__name__, proto.SerializeToString()


def tried(name, model, folder, cases):
    """How many faults change an answer to a real request, and the kinds of those not caught."""
    original, feeds = Original(model, folder, Cpu()), MODELS[name].feeds()[:2]
    cases = [replace(case, original=original) for case in cases]
    expected = [original.run(feed) for feed in feeds]
    planted, harmful, missed = 0, 0, []
    for kind, faulty in faulty_models(model, np.random.default_rng(0)):
        engine = Original(faulty, folder, Cpu())
        try:
            answers = [engine.run(feed) for feed in feeds]
        except RequestError:
            # A fault that fails to run is no silent one.
            continue
        pairs = zip(answers, expected, strict=True)
        errors = (plain_error(got[n], right[n], Measure()) for got, right in pairs for n in right)
        if max(errors) > Precision.FP32.tolerance:
            harmful += 1
            missed += [kind] * (not any(is_caught(engine, case) for case in cases))
        if (planted := planted + 1) == FAULTS:
            break
    return name, len(cases), planted, harmful, harmful - len(missed), ", ".join(missed)


def is_caught(engine, case):
    try:
        found = compare_closely(engine.run(case.inputs), case, Tolerances(Precision.FP32.tolerance))
    except RequestError:
        return True
    return any(isinstance(each, Mismatch) for each in found.values())


def row(name, bundle):
    rows, check = [], Builder.check

    def check_and_plant(builder, draft, segment, recording, *rest):
        cases = read_cases(recording.files[segment.name])
        rows.append(tried(name, draft.read(segment.original), draft.path, cases))
        return check(builder, draft, segment, recording, *rest)

    options = {"backend": "openvino", "offload": "all", "cache_dir": False, "require_full": True}
    with patch.object(Builder, "check", check_and_plant):
        trtsub.compile(MODELS[name].path(), bundle, shapes=MODELS[name].shapes, **options)
    (found,) = rows
    print(*found, file=sys.stderr, flush=True)
    return found


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, Path(folder, "bundle")) for name in names or NAMES.split()]
    show("Planted faults", ("Model", "Requests", "Planted", "Harmful", "Caught", "Missed"), rows)
    harmful, caught = (sum(each[column] for each in rows) for column in (3, 4))
    print(f"The check caught {caught} of {harmful}, for a target of 99%.")
    return caught < 0.99 * harmful


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
