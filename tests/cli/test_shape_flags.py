import contextlib
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtsub
from trtsub.cli.shape_flags import read_shape_values, read_shapes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x:1x3,y:8", {"x": (1, 3), "y": (8,)}),
        (" x : 1 X 3 , y:8, ", {"x": (1, 3), "y": (8,)}),
        ("'input:0':1x3,mask:0:2", {"input:0": (1, 3), "mask:0": (2,)}),
        ("onnx::Add_0:2\u00d73,图像:scalar", {"onnx::Add_0": (2, 3), "图像": ()}),
    ],
)
def test_shapes_as_people_type_them(text, expected):
    assert read_shapes([text], [], [], []) == {
        name: (shape,) * 3 for name, shape in expected.items()
    }


def test_the_flags_combine():
    assert read_shapes(["k:2"], ["x:1"], [], ["x:9"]) == {"k": ((2,),) * 3, "x": ((1,), (9,), (9,))}
    assert read_shape_values(["n:1x8/4x8/16x8,s:0.5"]) == {
        "n": [(1, 8), (4, 8), (16, 8)],
        "s": [(0.5,)] * 3,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1x3", "cannot read"),
        ("x:1,3", "cannot read '3'"),
        ("x:1xN", "must be sizes"),
        ("x:1,x:2", "twice"),
    ],
)
def test_malformed_shapes(text, cause):
    with pytest.raises(trtsub.OptionError, match=cause):
        read_shapes([text], [], [], [])


@settings(max_examples=500)
@given(st.text("ab:,x/ 019-.'\n\u00d7\u0663", max_size=16))
def test_any_text_gives_sizes_or_a_clear_error(text):
    for read in partial(read_shapes, [], [], high=[]), read_shape_values:
        with contextlib.suppress(trtsub.OptionError):
            for points in read([text]).values():
                assert [all(isinstance(n, int | float) for n in point) for point in points] == [
                    True
                ] * 3
