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
