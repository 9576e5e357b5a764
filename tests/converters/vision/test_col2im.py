import pytest

from tests.converters.variants import side_by_side
from tests.support import cpu_reasons, model, normal


@pytest.mark.parametrize(
    ("attrs", "image", "block", "blocks"),
    [
        ("strides = [2, 3]", [5, 6], [2, 3], 4),
        ("strides = [1, 2], pads = [1, 0, 2, 1]", [4, 5], [3, 3], 10),
        ("strides = [4, 2], dilations = [2, 3], pads = [0, 3, 1, 0]", [12, 7], [4, 2], 8),
        ("strides = [3]", [9], [2], 3),
        ("strides = [1, 2, 1], pads = [0, 1, 0, 0, 0, 1]", [3, 4, 2], [2, 2, 1], 12),
    ],
    ids=["tiles", "overlap", "dilations", "1-D with gaps", "3-D"],
)
def test_blocks_are_summed_into_a_picture(attrs, image, block, blocks, converted):
    rows = 2 * normal(*block).size
    proto = side_by_side(
        f"float[N,{rows},{blocks}] x",
        [f"Col2Im<{attrs}>(x, image, block)"],
        image=image,
        block=block,
    )
    feeds = [{"x": normal(n, rows, blocks)} for n in (1, 3)]
    shapes = {"x": [(n, rows, blocks) for n in (1, 2, 3)]}
    converted(proto, "Col2Im", "GatheredCol2Im", feeds, shapes=shapes)


def test_a_picture_of_a_dynamic_size(converted):
    proto = model(
        """(float[1,18,L] x, float[H,W] like) => (float[1,2,H,W] y) {
            image = Shape(like)  y = Col2Im<strides = [2, 2], pads = [1, 1, 1, 1]>(x, image, block) }""",
        block=[3, 3],
    )
    sizes = (1, 1, 1), (5, 4, 6), (8, 9, 20)
    feeds = [{"x": normal(1, 18, blocks), "like": normal(h, w)} for h, w, blocks in sizes]
    shapes = {name: [each[name].shape for each in feeds] for name in feeds[0]}
    converted(proto, "Col2Im", "GatheredCol2Im", feeds, shapes=shapes)


def test_dilations_that_onnx_runtime_reads_otherwise_are_declined(answered):
    call = "Col2Im<dilations = [2]>(x, image, block)"
    proto = side_by_side("float[1,4,3] x", [call], image=[5], block=[2])
    assert "disagree on dilations" in cpu_reasons(answered(proto))["y0"]
