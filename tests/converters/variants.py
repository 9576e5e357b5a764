"""Many variants of an op in one model, so that they share a build."""

from tests.support import model


def side_by_side(inputs, calls, opset=18, dtype="float", **weights):
    """Each call, such as "Relu(x)", gives an output of its own."""
    outputs = ", ".join(f"{dtype}[] y{n}" for n in range(len(calls)))
    nodes = "  ".join(f"y{n} = {call}" for n, call in enumerate(calls))
    return model(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **weights)
