import numpy as np
import pytest

from tests.converters.variants import side_by_side
from tests.support import cpu_reasons, model, normal

FEEDS = [{"x": normal(count, 2, 11, 8)} for count in (1, 3)]
SHAPES = {"x": [(count, 2, 11, 8) for count in (1, 2, 3)]}
MODES = "align_corners asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel"
WEIGHTS = {
    "smaller": [4, 3],
    "flat": [1, 13],
    "scales": np.float32([1, 1, 0.6, 0.4]),
    "slight": np.float32([1.05, 0.7]),
}


def resized(calls):
    calls = [f"Resize<antialias = 1, {each}" for each in calls]
    return side_by_side("float[N,2,11,8] x", calls, 19, **WEIGHTS)


@pytest.mark.parametrize(
    "kind",
    [
        'mode = "linear"',
        'mode = "cubic"',
        'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
    ],
)
def test_each_filter_in_each_coordinate_mode(kind, converted):
    proto = resized(
        f'{kind}, coordinate_transformation_mode = "{mode}"{target}'
        for mode in MODES.split()
        for target in ('>(x, "", scales)', ', axes = [2, 3]>(x, "", "", flat)')
    )
    converted(proto, "Resize", "MatrixResize", FEEDS, shapes=SHAPES)


@pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
def test_axes_and_aspect_ratios(backend, converted):
    policies = (f'keep_aspect_ratio_policy = "not_{each}"' for each in ("larger", "smaller"))
    proto = resized(
        [
            'mode = "linear", axes = [3, 2]>(x, "", "", smaller)',
            'mode = "linear", axes = [2, 3]>(x, "", slight)',
            *(f'mode = "linear", axes = [2, 3], {each}>(x, "", "", smaller)' for each in policies),
        ]
    )
    converted(proto, "Resize", "MatrixResize", FEEDS, backend, shapes=SHAPES)


@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_sizes_that_copy_the_batch_as_exporters_write_them(precision, within, converted):
    proto = model(
        """(float[N,2,11,8] x) => (float[] y) {
            kept = Shape<end = 2>(x)  sizes = Concat<axis = 0>(kept, smaller)
            y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes) }""",
        **WEIGHTS,
    )
    converted(
        proto, "Resize", "MatrixResize", FEEDS, within=within, shapes=SHAPES, precision=precision
    )


def test_a_picture_of_a_dynamic_size_is_declined(answered):
    call = 'Resize<mode = "linear", antialias = 1, axes = [2, 3]>(x, "", "", smaller)'
    proto = side_by_side("float[1,2,H,8] x", [call], **WEIGHTS)
    report = answered(proto, FEEDS[:1], shapes={"x": [(1, 2, h, 8) for h in (5, 8, 11)]})
    assert "dimension 2 of 'x' is not fixed" in cpu_reasons(report)["y0"]
