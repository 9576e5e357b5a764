import onnx

import trtsub
from tests.support import layout, model, normal
from trtsub.frontend.loading import load_model
from trtsub.ir.weights import Weights


def saved(folder):
    proto = model(
        "(float[1,1024] x) => (float[1,1024] y) { y = MatMul(x, w) }", w=normal(1024, 1024)
    )
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def test_no_protobuf_in_a_bundle_holds_a_weight(tmp_path, bundle):
    assert layout(trtsub.compile(saved(tmp_path), bundle)) == ["engine: y"]
    assert max(path.stat().st_size for path in bundle.glob("*.onnx")) < 1000
    assert trtsub.verify(bundle).ok


def test_explain_leaves_a_hole_for_a_large_weight(tmp_path):
    (tmp_path / "work").mkdir()
    weights = Weights(tmp_path / "work", hollow=True)
    assert not weights.array(load_model(saved(tmp_path), weights).graph.initializer[0]).any()
    assert layout(trtsub.explain(tmp_path / "m.onnx")) == ["engine: y"]
