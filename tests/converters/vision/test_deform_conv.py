import numpy as np
import pytest

from tests.support import model, normal


@pytest.mark.parametrize(
    ("attrs", "rest", "kernel", "group", "parts", "size"),
    [
        ("pads = [1, 1, 1, 1]", "b, mask", (3, 3), 1, 1, lambda h, w: (h, w)),
        ("pads = [0, 2, 1, 0]", '"", mask', (2, 3), 2, 3, lambda h, w: (h, w)),
        (
            "strides = [2, 3], dilations = [3, 2], pads = [1, 2, 2, 0]",
            "b",
            (2, 2),
            3,
            2,
            lambda h, w: ((h + 1) // 2, (w + 2) // 3),
        ),
    ],
    ids=["modulated", "groups", "strides"],
)
def test_a_deformable_convolution(attrs, rest, kernel, group, parts, size, converted):
    taps = parts * kernel[0] * kernel[1]
    proto = model(
        f"""(float[N,6,H,W] x, float[N,{2 * taps},A,B] offsets, float[N,{taps},A,B] mask) => (float[N,6,A,B] y) {{
            y = DeformConv<group = {group}, offset_group = {parts}, {attrs}>(x, w, offsets, {rest}) }}""",
        19,
        w=normal(6, 6 // group, *kernel) / 3,
        b=normal(6),
    )
    feeds = [
        {
            "x": normal(n, 6, h, w),
            "offsets": normal(n, 2 * taps, *size(h, w)) * 2,
            "mask": normal(n, taps, *size(h, w)),
        }
        for n, h, w in ((1, 1, 1), (2, 1, 5), (3, 7, 9))
    ]
    shapes = {name: [each[name].shape for each in feeds] for name in feeds[0]}
    converted(proto, "DeformConv", "SampledDeformConv", feeds, shapes=shapes)


def test_offsets_in_fp16_are_added_to_places_in_fp32(converted):
    proto = model(
        """(float[1,1,1,1500] x) => (float[1,1,1,1500] y) {
            offsets = Conv(x, moves)  y = DeformConv(x, w, offsets) }""",
        22,
        moves=np.float32([0, 0.25]).reshape(2, 1, 1, 1),
        w=np.ones((1, 1, 1, 1), np.float32),
    )
    converted(proto, "DeformConv", "SampledDeformConv", within=1e-2, precision="fp16")
