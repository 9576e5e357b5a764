"""A list of sizes that crosses a cut."""

import numpy as np

import trtsub
from tests.support import assert_same, layout, model, normal, reference


def test_a_cpu_segment_opens_with_sizes_from_an_engine(tmp_path):
    proto = model(
        """(float[1, 1, H, W] x) => (float[1, 1, h, w] y) {
            sides = Shape<start = 2>(x)  halves = Cast<to = 1>(sides)  root = Sqrt(halves)
            small = Cast<to = 7>(root)  sizes = Concat<axis = 0>(lead, small)
            e = Exp(x)  y = Resize(e, "", "", sizes)
        }""",
        lead=np.array([1, 1]),
    )
    shapes = {"x": ((1, 1, 4, 4), (1, 1, 9, 9), (1, 1, 16, 16))}
    options = {"backend": "openvino", "offload": "all", "cpu_nodes": "small,sizes,y"}
    report = trtsub.compile(proto, tmp_path / "b", shapes=shapes, **options)
    assert layout(report) == ["engine: sides halves root e", "cpu: small sizes y"]
    with trtsub.load(tmp_path / "b", fallback="error") as session:
        feed = {"x": normal(1, 1, 9, 16)}
        assert_same(session.run(None, feed), reference(proto, feed))
