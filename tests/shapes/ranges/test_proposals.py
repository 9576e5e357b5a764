"""Ranges from a few requests, whose ends the model still takes."""

import numpy as np
import onnx

from tests.support import model, normal, reference
from trtsub.compiler.range_proposals import propose_ranges


def ranges_for(proto, request, tmp_path):
    onnx.save(proto, tmp_path / "m.onnx")
    found = propose_ranges(tmp_path / "m.onnx", [request], {})
    for end in 0, 2:
        reference(proto, {n: np.zeros(points[end], np.float32) for n, points in found.items()})
    return {name: (points[0], points[2]) for name, points in found.items()}


def test_a_mask_stays_as_long_as_the_past_and_the_new_together(tmp_path):
    proto = model(
        """(float[1,new] x, float[1,past] cache, float[1,total] mask) => (float[1,total] y) {
            all = Concat<axis = 1>(cache, x)  y = Mul(all, mask) }"""
    )
    request = {"x": normal(1, 9), "cache": normal(1, 0), "mask": normal(1, 9)}
    assert ranges_for(proto, request, tmp_path) == {
        "x": ((1, 1), (1, 1024)),
        "cache": ((1, 0), (1, 1024)),
        "mask": ((1, 1), (1, 2048)),
    }


def test_a_mask_that_is_only_indexed_keeps_the_sum_that_it_is_named_for(tmp_path):
    proto = model(
        """(float[1,new] x, float[1,past] cache, float[1,"past + new"] mask) => (float[1,L] y) {
            all = Concat<axis = 1>(cache, x)  size = Size(all)  places = Range(zero, size, one)
            seen = Gather<axis = 1>(mask, places)  y = Mul(all, seen) }""",
        zero=0,
        one=1,
    )
    request = {"x": normal(1, 9), "cache": normal(1, 0), "mask": normal(1, 9)}
    assert ranges_for(proto, request, tmp_path)["mask"] == ((1, 1), (1, 2048))


def test_a_table_of_positions_limits_the_length(tmp_path):
    proto = model(
        """(float[B,T] x) => (float[B,T] y) {
            n = Shape<start = 1>(x)  p = Slice(table, zero, n)  y = Add(x, p) }""",
        table=normal(512),
        zero=[0],
    )
    assert ranges_for(proto, {"x": normal(1, 20)}, tmp_path) == {"x": ((1, 1), (32, 512))}


def test_a_picture_keeps_to_the_multiples_that_its_pyramid_needs(tmp_path):
    proto = model(
        """(float[1,1,"?","?"] x) => (float[1,1,"?","?"] y) {
            small = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x)
            large = Resize(small, "", scales)  y = Concat<axis = 1>(x, large) }""",
        scales=np.float32([1, 1, 8, 8]),
    )
    found = ranges_for(proto, {"x": normal(1, 1, 24, 400)}, tmp_path)
    assert found == {"x": ((1, 1, 8, 8), (1, 1, 1024, 1600))}


def test_positions_that_index_a_table_get_the_room_that_it_has(tmp_path):
    proto = model(
        """(float[1,T] x) => (float[1,T] y) { s = Shape(x)  n = Gather(s, one)
            p = Range(zero, n, one)  e = Gather(table, p)  y = Add(x, e) }""",
        table=normal(448),
        zero=0,
        one=1,
    )
    assert 128 <= ranges_for(proto, {"x": normal(1, 5)}, tmp_path)["x"][1][1] <= 448
