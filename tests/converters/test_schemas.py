"""Each built-in converter, against the installed schema of its op.

A valid node is varied in each attribute and optional input. Wherever ONNX Runtime runs the variant,
the converter must decline it, or give nodes that compute the same.
"""

import contextlib
from collections import defaultdict
from functools import cache
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import trtsub
from tests.conformance.cases import all_cases
from tests.converters.schema_examples import EXAMPLES
from tests.support import cpu_reasons, model, reference
from trtsub.backend_rules import openvino, tensorrt
from trtsub.backends.protocol import BuildSettings, Identity
from trtsub.compiler.prepare import typed_graph
from trtsub.converters.conversions import Conversions
from trtsub.converters.known_forms import KNOWN_FORMS, KNOWN_OPSETS
from trtsub.converters.library import built_in
from trtsub.errors import ModelError
from trtsub.ir.cutting import cut
from trtsub.ir.op_facts import is_random, rounds_activations
from trtsub.ir.weights import Weights
from trtsub.output_error import Measure
from trtsub.shapes.inference.operators import Operators

OTHER_VALUES = {
    AttributeProto.INT: (-1, 0, 1, 2),
    AttributeProto.FLOAT: (0.0, 0.5, 3.0, -3.4028234e38),
}
WORDS = {
    "activation": "Relu Tanh Sigmoid Elu sigmoid swish",
    "activation_type": "relu gelu silu swiglu identity",
    "auto_pad": "SAME_UPPER SAME_LOWER VALID",
    "coordinate_transformation_mode": "align_corners asymmetric half_pixel pytorch_half_pixel",
    "direction": "reverse bidirectional",
    "k_quant_type": "PER_TENSOR",
    "keep_aspect_ratio_policy": "not_larger not_smaller",
    "kernel_type": "POLY RBF SIGMOID",
    "mode": "avg max linear nearest cubic edge reflect CRD",
    "nearest_mode": "ceil floor round_prefer_ceil",
    "norm": "L1 L2",
    "post_transform": "LOGISTIC SOFTMAX SOFTMAX_ZERO PROBIT",
    "reduction": "add mul max min",
    "update_rule": "linear gated delta",
    "v_quant_type": "PER_TENSOR",
}
LISTS = {
    "dilations": [2, 2],
    "pads": [1, 0, 0, 1],
    "strides": [2, 1],
    "qkv_hidden_sizes": [8, 8, 32],
}
# ONNX's node tests give the valid nodes of its own ops. So many of each are varied.
CASES_OF_AN_OP = 4


@cache
def converters():
    found = built_in()
    for backend, name in (tensorrt, "tensorrt-rtx"), (tensorrt, "tensorrt"), (openvino, "openvino"):
        identity = Identity(name, "1", (), 10, False)
        found += backend.rules(BuildSettings(), identity, lambda op: True).converters
    # ONNX's own definition of an op is not ours to test.
    return list({type(each): each for each in found if "*" not in each.ops}.values())


@cache
def contrib_schemas():
    return {(each.domain, each.name): each for each in get_all_operator_schema()}


def schema_of(node, opset):
    """Each attribute's type and default, whether each input is optional, and how many outputs."""
    if onnx.defs.has(node.op_type, opset, node.domain):
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    else:
        schema = contrib_schemas()[node.domain, node.op_type]
    attributes = {
        name: (int(each.type), AttributeProto.FromString(each._default_value))
        for name, each in schema.attributes.items()
    }
    return attributes, [e.option.name == "Optional" for e in schema.inputs], len(schema.outputs)


def variants(proto, more):
    """Each with a label. `more` names a tensor for each optional input that the node lacks."""
    (node,) = proto.graph.node
    opset = next(each.version for each in proto.opset_import if each.domain == node.domain)
    attributes, optional, outputs = schema_of(node, opset)

    def changed(label, change):
        copy = onnx.ModelProto.FromString(proto.SerializeToString())
        change(copy.graph.node[0])
        del copy.graph.output[:]
        copy.graph.output.extend(
            onnx.ValueInfoProto(name=n) for n in copy.graph.node[0].output if n
        )
        return label, copy

    def with_attribute(name, value):
        def change(node):
            kept = [each for each in node.attribute if each.name != name]
            del node.attribute[:]
            node.attribute.extend(
                kept + ([] if value is None else [helper.make_attribute(name, value)])
            )

        return changed(f"{name}={value}", change)

    def with_input(position, name):
        def change(node):
            node.input.extend([""] * (position + 1 - len(node.input)))
            node.input[position] = name

        return changed(f"input {position}={name!r}", change)

    yield changed("as it is", lambda node: None)
    for name, (kind, default) in attributes.items():
        values = [None, *OTHER_VALUES.get(kind, ())]
        values += [helper.get_attribute_value(default)] if default.type else []
        values += WORDS.get(name, "").split() if kind == AttributeProto.STRING else []
        values += [LISTS[name]] if name in LISTS else []
        # ONNX Runtime 1.32 aborts on a negative limit.
        values = [each for each in values if name != "swiglu_limit" or (each or 0) >= 0]
        yield from (with_attribute(name, each) for each in values)
    # ONNX Runtime 1.32 crashes on a DFT whose axis is given as an empty name.
    for position, name in enumerate(node.input if node.op_type != "DFT" else ()):
        if name and optional[min(position, len(optional) - 1)]:
            yield with_input(position, "")
    yield from (with_input(*each) for each in more.items())
    extra = [f"extra{n}" for n in range(len(node.output), outputs)]
    for count in range(1, len(extra) + 1):
        yield changed(f"{count} more outputs", lambda node, n=count: node.output.extend(extra[:n]))


def faults(proto, feed, more, folder):
    """Also how many variants were converted and compared."""
    found, compared, operators = [], 0, Operators()
    for label, variant in variants(proto, more):
        try:
            graph, *_ = typed_graph(variant, Weights(folder), operators, ())
        except ModelError:
            continue
        conversions = Conversions(converters(), operators)
        for node in graph.nodes if len(graph.nodes) == 1 and not is_random(graph.nodes[0]) else ():
            for converter in conversions.converters_for(node):
                conversion = conversions.apply(converter, node, graph)
                if not (conversion and conversion.nodes and (expected := answer(variant, feed))):
                    continue
                ours = cut(graph.part(conversion.nodes, graph.inputs, graph.outputs))
                onnx.load_external_data_for_model(ours, str(folder))
                if got := answer(ours, feed):
                    compared += 1
                    within = 0.05 if converter.inexact or rounds_activations(node) else 1e-3
                    if (error := max(map(Measure(within).error, got, expected))) > within:
                        found.append(f"{type(converter).__name__} with {label}: {error:.2g}")
    return found, compared


def answer(proto, feed):
    """None where ONNX Runtime refuses it, or where it is outside the op's domain."""
    with contextlib.suppress(Exception):
        results = reference(proto, {e.name: feed[e.name] for e in proto.graph.input})
        return results if all(np.isfinite(each).all() for each in results) else None


def of_example(op, example):
    domain, _, name = op.rpartition("::")
    arrays = {f"in{n}": e for n, e in (dict(enumerate(example.inputs)) | example.more).items()}
    arrays = {name: np.asarray(each) for name, each in arrays.items() if each is not None}
    feed = {f"in{n}": arrays[f"in{n}"] for n in range(example.given)} or {"in1": arrays["in1"]}
    inputs = [f"in{n}" * (each is not None) for n, each in enumerate(example.inputs)]
    outputs = [f"out{n}" for n in range(example.outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, inputs, outputs, domain=domain, **example.attributes)],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(e.dtype), e.shape)
            for n, e in feed.items()
        ],
        [],
        [numpy_helper.from_array(each, n) for n, each in arrays.items() if n not in feed],
    )
    opsets = {"": 21, "com.microsoft": 1, "ai.onnx.ml": 3}.items()
    imports = [helper.make_opsetid(*each) for each in opsets]
    proto = helper.make_model(graph, ir_version=10, opset_imports=imports)
    return proto, feed, {position: f"in{position}" for position in example.more}


@pytest.mark.parametrize("op", EXAMPLES)
def test_each_variant_of_a_contrib_op_is_honoured_or_declined(op, tmp_path):
    results = [faults(*of_example(op, each), tmp_path) for each in EXAMPLES[op]]
    assert not (found := "; ".join(fault for each, _ in results for fault in each)), found
    assert sum(compared for _, compared in results)


def test_each_variant_of_onnxs_own_ops_is_honoured_or_declined(tmp_path):
    ops, by_op = {op for each in converters() for op in each.ops}, defaultdict(list)
    for case in all_cases().values():
        nodes, inputs = case.model.graph.node, case.data_sets[0][0]
        is_plain = all(isinstance(each, np.ndarray | np.generic) for each in inputs)
        if len(nodes) == 1 and nodes[0].op_type in ops and is_plain and not nodes[0].domain:
            by_op[nodes[0].op_type].append(case)
    found, compared = [], 0
    for cases in by_op.values():
        for case in cases[:: -(-len(cases) // CASES_OF_AN_OP)]:
            proto = onnx.ModelProto.FromString(case.model.SerializeToString())
            proto.ir_version = 10
            proto.opset_import[0].version = min(proto.opset_import[0].version, 24)
            names = (each.name for each in proto.graph.input)
            feed = dict(zip(names, map(np.asarray, case.data_sets[0][0]), strict=True))
            some, count = faults(proto, feed, {}, tmp_path)
            found, compared = found + [f"{case.name}: {each}" for each in some], compared + count
    assert not found, "; ".join(found)
    assert compared > 300


def test_every_op_with_a_converter_has_a_known_form_and_an_example():
    ops = {op for each in converters() for op in each.ops if "::" in op}
    # It is converted only together with the quantizer before it, which other tests cover.
    assert ops - EXAMPLES.keys() == {"com.microsoft::QAttention"}
    domains = (op.split("::") for op in ops)
    assert {name for domain, name in domains if domain not in KNOWN_OPSETS} <= KNOWN_FORMS.keys()


def test_an_attribute_that_a_newer_onnx_runtime_adds_is_declined():
    proto = model(
        "(float[2,4] x) => (float[2,4] y) { y = com.microsoft.QuickGelu<alpha = 2.0>(x) }"
    )
    with mock.patch.dict(KNOWN_FORMS, QuickGelu=KNOWN_FORMS["Gelu"]):
        report = trtsub.explain(proto, backend="tensorrt-rtx")
    assert (
        "GeluFamily declines it: it does not know the attribute alpha" in cpu_reasons(report)["y"]
    )


def test_an_attribute_of_a_newer_opset_is_declined():
    proto = model(
        """(float[1,1,8,8] x) => (float[1,1,6,6] y) {
            y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x) }""",
        19,
    )
    with mock.patch.dict(KNOWN_OPSETS, {"": 18}):
        report = trtsub.explain(proto, backend="tensorrt-rtx")
    assert "it does not know the attribute dilations" in cpu_reasons(report)["y"]
