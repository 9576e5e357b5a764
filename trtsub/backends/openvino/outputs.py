"""Gives the outputs that OpenVINO 2026.5 mishandles a node of their own, which changes nothing."""

from typing import Any

_RECURRENT = "GRUSequence", "LSTMSequence", "RNNSequence"


def detach_sequences(model: Any, ops: Any) -> None:
    """It merges a recurrent layer with the transposes around it, which its plan then forgets."""
    for op in model.get_ops():
        if op.get_type_name() in _RECURRENT:
            for reader in op.output(0).get_target_inputs():
                _detach(reader, ops)


def keep_results_of_branches(model: Any, ops: Any) -> None:
    """An If's result is lost when it grows, if its memory is shared with another tensor's.

    An output has memory of its own. So each becomes one more output, last, which nobody reads.
    The other nodes read a copy, since with several streams they would see an earlier result.
    """
    for op in model.get_ordered_ops():
        if op.get_type_name() in ("Loop", "TensorIterator"):
            keep_results_of_branches(op.get_function(), ops)
        elif op.get_type_name() == "If":
            for body in op.get_then_body(), op.get_else_body():
                keep_results_of_branches(body, ops)
            for result in op.outputs():
                readers = result.get_target_inputs()
                is_read = any(each.get_node().get_type_name() != "Result" for each in readers)
                if is_read and result.get_partial_shape().is_dynamic:
                    copy = _copied(result, ops)
                    for reader in readers:
                        reader.replace_source_output(copy)
                    model.add_results([ops.result(result)])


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
    reader.replace_source_output(_copied(reader.get_source_output(), ops))


def _copied(source: Any, ops: Any) -> Any:
    is_boolean = source.get_element_type().get_type_name() == "boolean"
    return (ops.logical_and if is_boolean else ops.maximum)(source, source).output(0)
