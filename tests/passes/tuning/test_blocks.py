"""The blocks of vision models move fewer bytes than they do after a plain cast."""

import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks.traffic import traffic
from tests.passes.tuning import blocks
from tests.support import normal


@pytest.mark.parametrize(
    ("proto", "shape"),
    [
        (blocks.convnext(32, 16), (2, 32, 16, 16)),
        (blocks.convnext(32, 16, is_spelled=True), (2, 32, 16, 16)),
        (blocks.yolo(64, 24), (1, 64, 24, 24)),
    ],
    ids=["ConvNeXt", "ConvNeXt with Erf", "YOLO"],
)
def test_bytes(tune, bundle, tmp_path, proto, shape):
    tune(proto, [{"x": normal(*shape)}])
    onnx.save(convert_float_to_float16(proto, keep_io_types=True), tmp_path / "plain.onnx")
    ours, plain = (
        traffic(each, {"x": shape}) for each in (bundle / "engine_0.onnx", tmp_path / "plain.onnx")
    )
    assert ours.moved < 0.85 * plain.moved
