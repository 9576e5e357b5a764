import numpy as np
import pytest

from tests.support import cpu_reasons, model, normal


@pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (10, "Resize(x, scales)"),
        (18, 'Resize(x, "", scales)'),
        (18, 'Resize<mode = "linear">(x, "", scales)'),
        (
            18,
            'Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, "", scales)',
        ),
    ],
)
def test_pixels_are_placed_by_the_scale(opset, node, backend, answered):
    proto = model(
        f"(float[1,2,H,5] x) => (y) {{ y = {node} }}", opset, scales=np.float32([1, 1, 1.3, 1.7])
    )
    feeds = [{"x": normal(1, 2, height, 5)} for height in (2, 7, 10)]
    assert not cpu_reasons(answered(proto, feeds, backend, samples=feeds))


def test_a_size_is_scaled_in_float32(wholly):
    proto = model(
        """(float[1,2,4,10] x) => (y, width) {
            y = Resize<mode = "nearest">(x, , scales)  width = Shape<start = 3>(y) }""",
        scales=np.float32([1, 1, 1, 0.7]),
    )
    wholly(proto)
