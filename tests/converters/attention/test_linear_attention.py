"""The ops of hybrid and vision-language decoders are one engine, on both backends."""

import pytest

import trtsub
from tests.converters.schema_examples import EXAMPLES
from tests.converters.test_schemas import of_example
from tests.support import IS_RECENT_ONNX_RUNTIME, assert_same, reference

OPS = "GatedAdd GatedRMSNorm LinearAttention LinearAttentionGate MRotaryEmbedding MatMulBnb4"


@pytest.mark.skipif(not IS_RECENT_ONNX_RUNTIME, reason="ONNX Runtime lacks these ops")
@pytest.mark.parametrize("op", OPS.split())
def test_it_is_one_engine(op, wholly, tmp_path):
    proto, feed, _ = of_example(name := f"com.microsoft::{op}", EXAMPLES[name][-1])
    for each in proto.graph.node[0].output:
        proto.graph.output.add(name=each)
    wholly(proto, None, [feed], within=1e-3)
    trtsub.compile(proto, tmp_path / "b", backend="openvino", require_full=True)
    with trtsub.load(tmp_path / "b", fallback="error") as session:
        assert_same(session.run(None, feed), reference(proto, feed), 1e-3)
