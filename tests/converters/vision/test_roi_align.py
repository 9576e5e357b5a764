import numpy as np
import pytest

import trtsub
from tests.converters.variants import side_by_side
from tests.network import parsed_session
from tests.support import assert_same, cpu_reasons, kernels, model, normal, reference

INPUTS = "float[N,2,H,W] x, float[R,4] boxes, int64[R] pictures"
SHAPES = {
    "x": ((1, 2, 1, 1), (2, 2, 8, 8), (3, 2, 16, 16)),
    "boxes": ((0, 4), (8, 4), (64, 4)),
    "pictures": ((0,), (8,), (64,)),
}
# Empty, inside out, wholly outside, far too large, and on the very edge.
ODD_BOXES = [[4, 4, 4, 4], [6, 7, 2, 1], [40, 40, 50, 50], [-90, -70, 80, 99], [-2, -2, 2, 2]]
HALF, WHOLE = (
    f'coordinate_transformation_mode = "{m}"' for m in ("half_pixel", "output_half_pixel")
)


def feed(batch, height, width, count):
    corners = np.sort(normal(40, 2, 2) * 6 + 5, axis=1).reshape(-1, 4)
    boxes = np.float32([*ODD_BOXES, *corners])[:count]
    x = normal(batch, 2, height, width)
    return {"x": x, "boxes": boxes, "pictures": np.arange(count) % batch}


FEEDS = [feed(3, 9, 13, 45), feed(2, 1, 1, 45), feed(1, 16, 5, 1), feed(2, 4, 4, 0)]


def pooled(variants, opset):
    size = "output_height = 2, output_width = 3"
    calls = [f"RoiAlign<{size}, {each}>(x, boxes, pictures)" for each in variants]
    return side_by_side(INPUTS, calls, opset)


@pytest.mark.parametrize(
    ("variants", "opset"),
    [
        (["sampling_ratio = 2", f"sampling_ratio = 3, spatial_scale = 0.5, {WHOLE}"], 16),
        ([f'sampling_ratio = 2, mode = "max", {HALF}'], 18),
        (["sampling_ratio = 1", 'sampling_ratio = 1, mode = "max"'], 10),
    ],
)
def test_a_fixed_number_of_samples(variants, opset, converted):
    converted(pooled(variants, opset), "RoiAlign", "SampledRoiAlign", FEEDS, shapes=SHAPES)


@pytest.mark.parametrize(
    ("variant", "opset"), [("sampling_ratio = 0", 16), ("spatial_scale = 0.5", 10)]
)
def test_as_many_samples_as_a_box_has_pixels(variant, opset, converted):
    converted(pooled([variant], opset), "RoiAlign", "MatrixRoiAlign", FEEDS, shapes=SHAPES)


@pytest.mark.parametrize(
    ("attrs", "reason"),
    [('mode = "max"', "is no product"), ("output_height = 7", "537,600 values a box")],
)
def test_adaptive_sampling_that_is_declined_has_a_remedy(attrs, reason, answered):
    proto = side_by_side(
        "float[1,256,2,300] x, float[1,4] boxes", [f"RoiAlign<{attrs}>(x, boxes, first)"], first=[0]
    )
    said = cpu_reasons(answered(proto))["y0"]
    assert reason in said and "export it with a sampling_ratio" in said


def test_the_map_is_not_copied_for_each_box(converted):
    proto = side_by_side(
        "float[1,8,200,300] x, float[1000,4] boxes",
        ["RoiAlign<sampling_ratio = 2>(x, boxes, first)"],
        first=[0] * 1000,
    )
    report = converted(proto, "RoiAlign", "SampledRoiAlign")
    assert kernels(report)["scratch_bytes"] < 4 * normal(8, 200, 300).nbytes


def test_places_stay_in_fp32_after_a_layer_in_fp16(converted):
    proto = model(
        """(float[1,1,2,1500] x, float[2,4] raw) => (float[2,1,1,7] y) {
            boxes = MatMul(raw, same)
            y = RoiAlign<output_width = 7, sampling_ratio = 2>(x, boxes, first) }""",
        same=np.eye(4, dtype=np.float32),
        first=[0, 0],
    )
    feeds = [{"x": normal(1, 1, 2, 1500), "raw": np.float32([[1100, 0, 1403, 2], [7, 0, 1300, 1]])}]
    converted(proto, "RoiAlign", "SampledRoiAlign", feeds, within=2e-3, precision="fp16")


@pytest.mark.parametrize(
    ("ratio", "pooled_map", "precision"),
    [(0, "x", "fp32"), (0, "features", "fp32"), (0, "features", "fp16"), (2, "x", "fp32")],
)
def test_a_nan_in_one_picture_reaches_no_box_of_another(ratio, pooled_map, precision, bundle):
    proto = model(
        f"""(float[2,3,8,8] x, float[2,4] boxes, int64[2] pictures) => (y) {{
            features = Conv(x, w)
            y = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = {ratio}>(
                {pooled_map}, boxes, pictures) }}""",
        w=normal(3, 3, 1, 1),
    )
    options = {"backend": "tensorrt-rtx", "offload": "all", "require_full": True}
    trtsub.compile(proto, bundle, precision=precision, **options)
    places = {"boxes": np.float32([[0, 0, 7, 7], [1, 2, 5, 6]]), "pictures": np.array([1, 1])}
    with parsed_session(bundle, fallback="silent") as session:
        for value in (1, np.nan, np.inf, -np.inf):
            request = places | {"x": normal(2, 3, 8, 8)}
            request["x"][0] = value
            within = 1e-4 if precision == "fp32" else 2e-3
            assert_same(session.run(None, request), reference(proto, request), within)
        counts = session.stats()["engine_0"]
    assert (counts["engine_runs"], counts["cpu_runs"]) == (1, 3)
