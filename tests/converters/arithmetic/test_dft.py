import pytest

from tests.converters.variants import side_by_side
from tests.support import cpu_reasons, model, normal, random_feed

INPUTS = "float[N,6,5,1] real, float[N,6,5,2] both"
SHAPES = {name: [(n, 6, 5, k) for n in (1, 2, 3)] for name, k in (("real", 1), ("both", 2))}
NUMBERS = {"four": 4, "seven": 7, "eight": 8, "nine": 9, "zero": 0, "one": 1, "back": -3}


@pytest.mark.parametrize(
    ("calls", "opset"),
    [
        (["DFT(real)", "DFT<axis = -2>(both)", "DFT<axis = 2, onesided = 1>(real)"], 17),
        (["DFT(both, four)", "DFT<onesided = 1>(real, nine)", "DFT<inverse = 1>(both, eight)"], 17),
        (["DFT(both)", 'DFT<inverse = 1>(real, "", one)', "DFT(both, seven, back)"], 20),
        ([f"DFT<inverse = 1, onesided = 1>(both{n})" for n in ("", ", nine")], 20),
    ],
    ids=["axes", "lengths", "axis as an input", "to a real signal"],
)
def test_a_transform_of_a_fixed_length(calls, opset, converted):
    proto = side_by_side(INPUTS, calls, opset, **NUMBERS)
    feeds = [random_feed(proto, N=count) for count in (1, 3)]
    converted(proto, "DFT", "MatrixDft", feeds, shapes=SHAPES)


def test_a_signal_of_any_length_is_padded_or_cut(converted):
    proto = side_by_side("float[2,T,1] x", ["DFT(x, seven)"], 17, **NUMBERS)
    feeds = [{"x": normal(2, length, 1)} for length in (2, 7, 12)]
    converted(proto, "DFT", "MatrixDft", feeds, shapes={"x": [f["x"].shape for f in feeds]})


@pytest.mark.parametrize(
    ("calls", "opset"),
    [
        (["DFT(x)", "DFT<inverse = 1>(x, four, back)", 'DFT(x, "", zero)'], 20),
        (["DFT<axis = -2>(x)"], 17),
    ],
)
def test_the_axis_is_moved_for_openvino(calls, opset, converted):
    proto = side_by_side("float[2,3,4,2] x", calls, opset, **NUMBERS)
    converted(proto, "DFT", "DftAxis", backend="openvino")


@pytest.mark.parametrize(
    ("calls", "opset"),
    [
        (["DFT<onesided = 1>(x)", "DFT<onesided = 1, axis = -2>(x, seven)"], 17),
        (["DFT<onesided = 1>(x)", "DFT<onesided = 1>(x, eight, back)"], 20),
    ],
)
def test_half_a_spectrum_on_openvino(calls, opset, converted):
    proto = side_by_side("float[2,T,5,1] x", calls, opset, **NUMBERS)
    feeds = [{"x": normal(2, length, 5, 1)} for length in (2, 7, 12)]
    shapes = {"x": [each["x"].shape for each in feeds]}
    converted(proto, "DFT", "HalfSpectrum", feeds, backend="openvino", shapes=shapes)


def test_a_signal_from_half_a_spectrum_on_openvino(converted):
    proto = side_by_side("float[2,5,2] x", ["DFT<inverse = 1, onesided = 1>(x)"], 20)
    converted(proto, "DFT", "MatrixDft", backend="openvino")


def test_it_stays_in_fp32(converted):
    proto = model("(float[1,64,1] x) => (float[1,64,2] y) { y = DFT(x) }", 17)
    converted(proto, "DFT", "MatrixDft", precision="fp16")


@pytest.mark.parametrize(
    ("shape", "call", "reason"),
    [
        ("1,4096,1", "DFT(x)", "too large a matrix"),
        ("1,5,2", "DFT<inverse = 1, onesided = 1>(x, four)", "disagree on a half spectrum"),
    ],
)
def test_what_is_declined(shape, call, reason, answered):
    proto = side_by_side(f"float[{shape}] x", [call], 20, **NUMBERS)
    assert reason in cpu_reasons(answered(proto))["y0"]
