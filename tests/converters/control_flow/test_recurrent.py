import numpy as np
import pytest

from tests.support import cpu_reasons, model, normal


def layer(op, activations, alpha, beta=None):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    names = ", ".join(f'"{name}"' for name in activations.split())
    attrs = f"activations = [{names}], activation_alpha = {alpha}"
    attrs += f", activation_beta = {beta}" if beta else ""
    return model(
        f"""(float[4,3,5] x) => (float[4,2,3,2] y) {{
            y = {op}<hidden_size = 2, direction = "bidirectional", {attrs}>(x, w, r) }}""",
        w=normal(2, 2 * gates, 5) / 2,
        r=normal(2, 2 * gates, 2) / 2,
    )


@pytest.mark.parametrize(
    "variant",
    [
        ("RNN", "LeakyRelu LeakyRelu", [0.1, 0.6]),
        ("RNN", "Tanh LeakyRelu", [0.6]),
        ("GRU", "Sigmoid LeakyRelu Sigmoid Tanh", [0.6]),
        ("GRU", "HardSigmoid Tanh HardSigmoid Tanh", [0.1, 0.6], [0.3, 0.5]),
        ("LSTM", "Sigmoid Tanh Tanh HardSigmoid LeakyRelu Tanh", [0.3, 0.6], [0.4]),
    ],
    ids=lambda variant: variant[1],
)
def test_each_direction_has_its_own_parameters(variant, converted):
    converted(layer(*variant), variant[0], "TwoDirections")


def test_too_few_parameters_are_declined(answered):
    proto = layer("GRU", "Sigmoid LeakyRelu Sigmoid Elu", [0.6])
    assert "one value for each" in cpu_reasons(answered(proto))["y"]


@pytest.mark.parametrize(
    ("opset", "resize"),
    [
        (11, 'Resize<mode = "linear">(f, none, scales)'),
        (18, 'Resize(f, "", scales)'),
        (18, 'Resize<mode = "linear">(f, "", "", sizes)'),
        (18, 'Resize<axes = [-1]>(f, "", twice)'),
    ],
)
def test_a_resize_shares_the_engine_of_a_recurrent_layer(opset, resize, wholly):
    proto = model(
        f"""(float[T,1,4] x) => (float[1,4,U] y) {{
            o = LSTM<hidden_size = 4>(x, w, w)  t = Transpose<perm = [2, 1, 3, 0]>(o)
            f = Reshape(t, shape)  y = {resize} }}""",
        opset,
        w=normal(1, 16, 4),
        shape=np.int64([1, 4, -1]),
        none=np.float32([]),
        scales=np.float32([1, 1, 2]),
        twice=np.float32([2]),
        sizes=np.int64([1, 4, 20]),
    )
    shapes = {"x": ((3, 1, 4), (6, 1, 4), (9, 1, 4))}
    wholly(proto, "ResizeAsPicture", [{"x": normal(5, 1, 4)}], shapes=shapes)
