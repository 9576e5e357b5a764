"""Gives the outputs that OpenVINO 2026.5 mishandles a node of their own, which changes nothing."""

from typing import Any

_MOVES = "Reshape", "Squeeze", "Transpose", "Unsqueeze"


def detach_sequences(model: Any, ops: Any) -> None:
    """Once its plan is imported, a recurrent layer writes an output with two axes swapped."""
    for result in model.get_results():
        source = result.input_value(0).get_node()
        while source.get_type_name() in _MOVES:
            source = source.input_value(0).get_node()
        if source.get_type_name() in ("GRUSequence", "LSTMSequence", "RNNSequence"):
            _detach(result, ops)


def detach_echoes(model: Any, compiled: Any, ops: Any) -> bool:
    """An input that it hands straight on is freed too early when its shape changes.

    Only the compiled model shows which those are. Returns whether there was one.
    """
    built = compiled.get_runtime_model().get_results()
    echoes = [
        result
        for result, final in zip(model.get_results(), built, strict=True)
        if result.get_output_partial_shape(0).is_dynamic
        and _layer_type(final.input_value(0).get_node()) == "Input"
    ]
    for result in echoes:
        _detach(result, ops)
    return bool(echoes)


def _layer_type(node: Any) -> str:
    return str(node.get_rt_info()["layerType"].astype(str))


def _detach(result: Any, ops: Any) -> None:
    source = result.input_value(0)
    same = (
        ops.logical_and if source.get_element_type().get_type_name() == "boolean" else ops.maximum
    )
    result.input(0).replace_source_output(same(source, source).output(0))
