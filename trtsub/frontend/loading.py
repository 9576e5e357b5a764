"""Reads a model, and moves its weights into the store."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from trtsub.errors import ModelError
from trtsub.frontend.model_files import model_file, read_model
from trtsub.ir.index import subgraphs
from trtsub.ir.limits import check_structure
from trtsub.ir.weights import Weights
from trtsub.store.files import digest_of

# A path, a file's bytes, an onnx.ModelProto, or an onnx_graphsurgeon.Graph.
ModelLike = Any


def load_model(model: ModelLike, weights: Weights) -> onnx.ModelProto:
    """A copy of the model that refers to `weights`. The caller's object is left as it was."""
    path = Path.cwd() / "model.onnx"
    if isinstance(model, str | os.PathLike):
        path = model_file(model)
        model = read_model(path)
    elif isinstance(model, bytes | bytearray | memoryview):
        model = read_model(bytes(model))
    elif not isinstance(model, onnx.ModelProto):
        model = _export(model)
    if not model.graph.output or not model.opset_import:
        raise ModelError("The model has no outputs or no opset: it is empty, or cut short.")

    check_structure(model)
    light = onnx.ModelProto(**_fields(model, but="graph"))
    light.graph.CopyFrom(onnx.GraphProto(**_fields(model.graph, but="initializer")))
    for node in _all_nodes(light):
        for tensor in _embedded_tensors(node):
            tensor.CopyFrom(weights.store(tensor, path))
        _tidy_annotations(node)
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            weights.solid.update(node.input[1:])
    light.graph.initializer.extend(weights.store(each, path) for each in model.graph.initializer)
    # Protobuf frees replaced data only along with its whole message.
    return onnx.ModelProto.FromString(light.SerializeToString())


def stored_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, dict[str, str]]]:
    """The name of each weight that is external data, with its location, offset and length."""
    embedded = (tensor for node in _all_nodes(model) for tensor in _embedded_tensors(node))
    for each in (*model.graph.initializer, *embedded):
        if each.external_data:
            yield each.name, {entry.key: entry.value for entry in each.external_data}


def external_files(model: onnx.ModelProto) -> list[str]:
    return sorted({where["location"] for _, where in stored_tensors(model)})


def digests_of_files(model: ModelLike) -> dict[str, str]:
    """As a manifest's `model_files`. A model in memory has no file, unless it is bytes."""
    content: Path | bytes
    if isinstance(model, str | os.PathLike):
        path = model_file(model)
        content, folder, proto = path, path.parent, read_model(path)
    elif isinstance(model, bytes):
        content, folder, proto = model, Path.cwd(), read_model(model)
    else:
        return {}
    files = {name: digest_of(folder / name) for name in external_files(proto)}
    return {"": digest_of(content)} | files


def _export(graph: Any) -> Any:
    import onnx_graphsurgeon as gs

    if not isinstance(graph, gs.Graph):
        raise ModelError(
            "A model is a path, bytes, an onnx.ModelProto or a graphsurgeon Graph, "
            f"not {type(graph).__name__}."
        )
    try:
        return gs.export_onnx(graph)
    except Exception as error:
        raise ModelError(f"The graphsurgeon Graph cannot be exported: {error}") from error


def _fields(message: Any, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    pending = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    while pending:
        node = pending.pop()
        yield node
        for _, body in subgraphs(node):
            pending.extend(body.node)


def _embedded_tensors(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attr in node.attribute:
        is_external = attr.t.data_location == onnx.TensorProto.EXTERNAL
        if attr.HasField("t") and (node.op_type == "Constant" or is_external):
            yield attr.t
        yield from attr.g.initializer


def _tidy_annotations(node: onnx.NodeProto) -> None:
    # An engine's file, compiled again, speaks of another model's nodes.
    for entry in [each for each in node.metadata_props if each.key.startswith("trtsub.")]:
        node.metadata_props.remove(entry)
    # Paddle writes these as attributes, which no op has, so ONNX Runtime would refuse them.
    for attr in [attr for attr in node.attribute if attr.name in ("skip_quant", "op_namescope")]:
        value = onnx.helper.get_attribute_value(attr)
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        node.metadata_props.add(key=attr.name, value=text)
        node.attribute.remove(attr)
