"""Gives the outputs that OpenVINO 2026.5 mishandles a node of their own, which changes nothing."""

from typing import Any

_RECURRENT = "GRUSequence", "LSTMSequence", "RNNSequence"


def detach_sequences(model: Any, ops: Any) -> None:
    """It merges a recurrent layer with the transposes around it, which its plan then forgets."""
    for op in model.get_ops():
        if op.get_type_name() in _RECURRENT:
            for reader in op.output(0).get_target_inputs():
                _detach(reader, ops)


def detach_branches(model: Any, ops: Any) -> None:
    """A branch that hands a dynamic input straight on may give other memory on its first run."""
    for op in model.get_ops():
        if op.get_type_name() in ("Loop", "TensorIterator"):
            detach_branches(op.get_function(), ops)
        for body in (op.get_then_body(), op.get_else_body()) if op.get_type_name() == "If" else ():
            detach_branches(body, ops)
            # It drops the ops that change nothing only later, so any result may become an input.
            for result in body.get_results():
                if result.get_output_partial_shape(0).is_dynamic:
                    _detach(result.input(0), ops)


def detach_echoes(model: Any, compiled: Any, ops: Any) -> bool:
    """An input that it hands straight on is freed too early when its shape changes.

    Only the compiled model shows which those are. Returns whether there was one.
    """
    built = compiled.get_runtime_model().get_results()
    echoes = [
        result
        for result, final in zip(model.get_results(), built, strict=True)
        if result.get_output_partial_shape(0).is_dynamic
        and layer_type(final.input_value(0).get_node()) == "Input"
    ]
    for result in echoes:
        _detach(result.input(0), ops)
    return bool(echoes)


def layer_type(node: Any) -> str:
    return str(node.get_rt_info()["layerType"].astype(str))


def _detach(reader: Any, ops: Any) -> None:
    source = reader.get_source_output()
    same = (
        ops.logical_and if source.get_element_type().get_type_name() == "boolean" else ops.maximum
    )
    reader.replace_source_output(same(source, source).output(0))
