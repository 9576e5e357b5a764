"""Puts a decoder into the forms in which OpenVINO generates fastest."""

import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.values import Array

# It starts a plan that holds a graph in OpenVINO's XML, a zero byte, and the weights.
UNCOMPILED = b"trtsub: compile on load\n"


def make_stateful(model: Any, states: Mapping[str, str], openvino: Any) -> None:
    """`states` maps outputs to inputs. Each becomes a variable that is named by its position.

    Then OpenVINO's attention appends to it in place, and shares each head among its queries.
    The pattern needs one more input, which is last: the state's row for each row of the batch.
    """
    ops, joined = openvino.opset13, {}
    model.add_parameters([rows := ops.parameter([-1], np.int32)])
    parameters = {name: each for each in model.get_parameters() for name in each.output(0).names}
    for position, name in enumerate(states.values()):
        past = parameters[name]
        (reader,) = past.output(0).get_target_inputs()
        join = reader.get_node()
        _, heads, _, depth = (each.get_min_length() for each in past.get_partial_shape())
        batch = ops.gather(ops.shape_of(join.input_value(1)), [0], 0)
        info = openvino.op.util.VariableInfo()
        info.variable_id, info.data_type = str(position), past.get_element_type()
        info.data_shape = openvino.PartialShape([-1, heads, -1, depth])
        variable = openvino.op.util.Variable(info)
        empty = ops.concat([batch, ops.constant(np.array([heads, 0, depth]))], 0)
        start = ops.broadcast(ops.constant(0, info.data_type), empty)
        reader.replace_source_output(ops.gather(ops.read_value(start, variable), rows, 0).output(0))
        for result in _readers(join, "Result"):
            model.remove_result(next(e for e in model.get_results() if _is_same(e, result)))
            result.input(0).replace_source_output(start.output(0))
        model.add_variables([variable])
        model.add_sinks([ops.assign(join, variable)])
        model.remove_parameter(past)
        joined[join.get_instance_id()] = join
    model.validate_nodes_and_infer_types()
    for attention in model.get_ops():
        if attention.get_type_name() == "ScaledDotProductAttention":
            _connect(attention, joined, ops)
    model.validate_nodes_and_infer_types()


def _connect(attention: Any, joined: Mapping[int, Any], ops: Any) -> None:
    """OpenVINO's reader repeats the heads in a way that its own pattern does not match."""
    heads = attention.input_value(0).get_partial_shape()[1].get_length()
    for position in 1, 2:
        join = attention.input_value(position).get_node()
        while join.get_type_name() in ("Reshape", "Tile", "Unsqueeze"):
            join = join.input_value(0).get_node()
        if join.get_instance_id() not in joined:
            return
        _, own, _, depth = (each.get_min_length() for each in join.get_output_partial_shape(0))
        if own != heads:
            ones = np.ones((1, 1, heads // own, 1, 1), join.get_output_element_type(0).to_dtype())
            copies = ops.multiply(ops.unsqueeze(join, 2), ones)
            join = ops.reshape(copies, [0, heads, -1, depth], special_zero=True)
        attention.input(position).replace_source_output(join.output(0))
    # It also guards against rows that are all mask, and trtsub's masks have none.
    for guard in _readers(attention, "Select"):
        guard.output(0).replace(attention.output(0))


def _readers(op: Any, kind: str) -> list[Any]:
    nodes = (each.get_node() for each in op.output(0).get_target_inputs())
    return [node for node in nodes if node.get_type_name() == kind]


def _is_same(one: Any, other: Any) -> bool:
    return bool(one.get_instance_id() == other.get_instance_id())


def keep_weights_narrow(model: Any, ops: Any) -> bool:
    """A CPU with no fp16 arithmetic would widen the weights once, and read twice their bytes.

    A step of one token takes as long as that reading, so each product widens them as it goes.
    Returns whether there was such a product.
    """
    has_narrow_weights = False
    for product in model.get_ops():
        if (
            product.get_type_name() != "MatMul"
            or product.get_element_type().get_type_name() != "f16"
        ):
            continue
        weights, flags = _array_from(product.input_value(1).get_node()), product.get_attributes()
        if weights is None or weights.ndim != 2:
            continue
        rows = np.ascontiguousarray(weights if flags["transpose_b"] else weights.T, np.float16)
        wide = ops.convert(ops.constant(rows), "f32")
        values = ops.convert(product.input_value(0), "f32")
        result = ops.matmul(values, wide, flags["transpose_a"], transpose_b=True)
        product.output(0).replace(ops.convert(result, "f16").output(0))
        has_narrow_weights = True
    return has_narrow_weights


def _array_from(op: Any) -> Array | None:
    """The floats of a weight. One that is tied to the embedding is transposed and cast first."""
    kind = op.get_type_name()
    if kind not in ("Constant", "Convert", "Transpose"):
        return None
    if op.get_element_type().get_type_name() not in ("f16", "f32"):
        return None
    if kind == "Constant":
        return np.asarray(op.data)
    array = _array_from(op.input_value(0).get_node())
    if array is None or kind == "Convert":
        return array
    order = getattr(op.input_value(1).get_node(), "data", ())
    return array.T if list(order) == [1, 0] else None


def as_uncompiled_plan(model: Any, folder: Path, openvino: Any) -> bytes:
    """OpenVINO 2026.5 reads fp16 weights as they are only if it sees state and a plain attention
    op. An exported model has lost that op to fusion, so this one is compiled when it is loaded.
    """
    with tempfile.TemporaryDirectory(dir=folder) as holder:
        graph, weights = Path(holder, "model.xml"), Path(holder, "model.bin")
        openvino.serialize(model, graph, weights)
        return b"".join((UNCOMPILED, graph.read_bytes(), b"\0", weights.read_bytes()))


def read_uncompiled(plan: bytearray | mmap.mmap, core: Any, tensor: Any) -> Any:
    end = plan.find(b"\0", 0)
    weights = tensor(np.frombuffer(plan, np.uint8, offset=end + 1), True)
    model = core.read_model(bytes(plan[len(UNCOMPILED) : end]), weights)
    for op in model.get_ops():
        if op.get_type_name() == "Constant" and op.get_element_type().get_type_name() == "f16":
            for widening in _readers(op, "Convert"):
                # Without this mark, it is folded into an fp32 constant.
                widening.get_rt_info()["decompression_0"] = ""
    return model
