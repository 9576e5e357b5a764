"""Ops that TensorRT lacks, but that plain arithmetic computes."""

import numpy as np
import onnx
import pytest

from tests.network import parsed_session
from tests.support import assert_same, model, normal, reference

X = np.array([0, 1, 5, 77, 255, 256, 70_000, -1, -6, -70_000, 2**31 - 1, -(2**31)])


@pytest.mark.parametrize(
    ("nodes", "constant"),
    [
        (
            'u = Cast<to = 13>(x)  s = BitShift<direction = "RIGHT">(u, c)  y = Cast<to = 7>(s)',
            np.uint64(3),
        ),
        (
            'u = Cast<to = 13>(x)  s = BitShift<direction = "RIGHT">(u, c)  y = Cast<to = 7>(s)',
            np.uint64(1),
        ),
        (
            'u = Cast<to = 12>(x)  s = BitShift<direction = "LEFT">(u, c)  y = Cast<to = 7>(s)',
            np.uint32(5),
        ),
        (
            "u = Cast<to = 12>(x)  n = BitwiseNot(u)  s = BitwiseXor(c, n)  y = Cast<to = 7>(s)",
            np.uint32(0x5F0),
        ),
        ("y = BitwiseAnd(x, c)", np.int64(0b1110_0101)),
        ("y = BitwiseAnd(x, c)", np.int64(-8)),
        ("y = BitwiseOr(x, c)", 2 ** np.arange(12) + 6),
        ("y = BitwiseNot(x)", 0),
    ],
)
def test_bits(wholly, bundle, nodes, constant):
    proto = model(f"(int64[12] x) => (int64[12] y) {{ {nodes} }}", c=constant)
    wholly(proto, "BitArithmetic", [{"x": X}])
    with parsed_session(bundle) as session:
        assert_same(session.run(None, {"x": X}), reference(proto, {"x": X}))


def test_nibbles_of_bytes(wholly):
    proto = model(
        """(uint8[256] x) => (uint8[256] low, float[256] y) {
            low = BitwiseAnd(x, mask)  high = BitShift<direction = "RIGHT">(x, four)  y = Cast<to = 1>(high) }""",
        mask=np.uint8(15),
        four=np.uint8(4),
    )
    wholly(proto, "BitArithmetic", [{"x": np.arange(256, dtype=np.uint8)}])


@pytest.mark.parametrize("reader", ["Slice(order, a0, a3)", "Gather(order, a3)"])
def test_the_first_few_of_a_long_sort(wholly, reader):
    proto = model(
        f"""(float[N] x) => (int64[?] y, float[?] best) {{
            n = Shape(x)  sorted, order = TopK(x, n)  y = {reader}  best = Slice(sorted, a0, a3, a0) }}""",
        a0=[0],
        a3=[3],
    )
    wholly(proto, "ShortSort", [{"x": normal(n)} for n in (4, 5000)], dims={"N": (4, 8400)})


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("sizes", [(5, 6), (1, 3), (2, 3, 4)])
def test_a_grid_of_the_pictures_size(wholly, corners, sizes):
    rank, names = len(sizes), ["D", "H", "W"][-len(sizes) :]
    proto = model(
        f"""(float[2,1,{",".join(names)}] x, float[2,{rank},{rank + 1}] theta)
            => (float[2,{",".join(names)},{rank}] y) {{
            size = Shape(x)  y = AffineGrid<align_corners = {corners}>(theta, size) }}""",
        opset=20,
    )
    feeds = [{"x": normal(2, 1, *sizes), "theta": normal(2, rank, rank + 1)}]
    wholly(proto, "ComputedGrid", feeds, dims=dict.fromkeys(names, (1, 8)))


@pytest.mark.parametrize("zero", [np.uint16(30_000), np.int16(-7)])
def test_quantizers_of_16_bits(wholly, zero):
    proto = model(
        """(float[2,4] x) => (float[2,3] y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            w = DequantizeLinear(stored, s, z)  y = MatMul(d, w) }""",
        opset=21,
        s=np.float32(2**-15),
        z=zero,
        stored=(3000 * np.abs(normal(4, 3))).astype(zero.dtype),
    )
    wholly(proto, "OtherGrids")


LINEAR = "coefficients = [0.1, -0.5, 0.3, 0.9, 0.2, -0.7], intercepts = [0.5, -0.2]"
VECTORS = (
    "n_supports = 2, support_vectors = [0.1, -0.5, 0.3, 0.9, 0.2, -0.7], coefficients = [0.7, -1.2], "
    "rho = [0.3], kernel_params = [0.4, 1.0, 3.0]"
)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ml.Scaler<offset = [0.1, 0.2, -0.3], scale = [1.5, 0.5, 2.0]>(x)",
        *(f'y = ml.Normalizer<norm = "{norm}">(x)' for norm in ("MAX", "L1", "L2")),
        "y = ml.Imputer<imputed_value_floats = [4.0, 5.0, 6.0], replaced_value_float = 0.0>(x)",
        "y = ml.Binarizer<threshold = 0.3>(x)",
        "y = ml.ArrayFeatureExtractor(x, columns)",
        "y = ml.FeatureVectorizer<inputdimensions = [3, 3]>(x, x)",
        "y = ml.LabelEncoder<keys_floats = [0.0, -2.0], values_floats = [7.0, 8.0], default_float = 1.0>(x)",
        "e = ml.OneHotEncoder<cats_int64s = [-2, 0, 1]>(x)  y = Flatten(e)",
        f"y = ml.LinearRegressor<targets = 2, {LINEAR}>(x)",
        *(
            f'label, p = ml.LinearClassifier<classlabels_ints = [3, 9], post_transform = "{last}", {LINEAR}>(x)'
            "  number = Cast<to = 1>(label)  column = Flatten(number)  y = Add(p, column)"
            for last in ("NONE", "LOGISTIC", "SOFTMAX")
        ),
        *(
            f'y = ml.SVMRegressor<kernel_type = "{kernel}", {VECTORS}>(x)'
            for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
        ),
    ],
)
def test_classical_models(wholly, nodes):
    text = f"(float[4,3] x) => (float[4,?] y) {{ {nodes.replace('ml.', 'ai.onnx.ml.')} }}"
    proto = model(text, columns=[2, 0])
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    x = np.float32([[0.5, 1.5, -2], [0, 0, 0], [-1, -3, -0.5], [2, 0, 0.3]])
    wholly(proto, feeds=[{"x": x}])


@pytest.mark.parametrize("outputs", ["y", "y, new_mean, new_variance"])
def test_batch_normalization_in_training_mode(outputs, wholly):
    proto = model(
        f"""(float[2,4,5] x) => ({outputs}) {{ y, new_mean, new_variance =
            BatchNormalization<training_mode = 1, momentum = 0.8>(x, gain, shift, mean, variance) }}""",
        **{name: normal(4, seed=n) for n, name in enumerate(("gain", "shift", "mean", "variance"))},
    )
    wholly(proto, "BatchStatistics")
