import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtsub
from tests.support import layout, model, normal

PRODUCT = model("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=normal(32, 32))
SHAPES = {"x": (2, 32)}


def refusal(source, bundle, kind=trtsub.ModelError, **options):
    before = set(bundle.parent.iterdir())
    with pytest.raises(kind) as raised:
        trtsub.compile(source, bundle, cache_dir=False, **options)
    assert set(bundle.parent.iterdir()) == before
    return str(raised.value)


def saved_with_external_data(folder):
    folder.mkdir()
    copy = onnx.ModelProto.FromString(PRODUCT.SerializeToString())
    onnx.save(copy, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "holds no graph"),
        (b"just some notes\n", "not an ONNX model"),
        (PRODUCT.SerializeToString()[:2000], "cut short"),
    ],
    ids=["missing", "empty", "text", "truncated"],
)
def test_unreadable_files(content, cause, tmp_path, bundle):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx", bundle)


def test_external_data_that_is_missing_or_short(tmp_path, bundle):
    path = saved_with_external_data(tmp_path / "in")
    path.with_suffix(".data").write_bytes(b"short")
    assert "cut short" in refusal(path, bundle, shapes=SHAPES)
    path.with_suffix(".data").unlink()
    assert "'m.data', which is missing" in refusal(path, bundle, shapes=SHAPES)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(how, tmp_path, bundle):
    path = saved_with_external_data(tmp_path / "in")
    outside = path.with_suffix(".data").rename(tmp_path / "secret")
    path.with_suffix(".data").symlink_to(outside)
    proto = onnx.load(path, load_external_data=False)
    location = {"relative": "../secret", "absolute": str(outside), "link": "m.data"}[how]
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    assert "outside the model's folder" in refusal(path, bundle, shapes=SHAPES)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = custom.Mystery(x)", "custom::Mystery"),
        ("y = relu(x)", "Did you mean 'Relu'"),
        ("y = Add(x, ghost)", "'ghost' is used"),
        ("y = Relu(x)  y = Abs(x)", "written twice"),
        ("n = Cast<to = 7>(x)  y = Add(x, n)", "Neither the backend nor ONNX Runtime"),
    ],
)
def test_invalid_graphs(body, cause, bundle):
    assert cause in refusal(model(f"(float[2] x) => (float[2] y) {{ {body} }}"), bundle)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "--dim N=1:1:4"),
        ({"shapes": {"X": (1, 32)}}, "Did you mean 'x'"),
        ({"shapes": {"x": ((8, 32), (4, 32), (2, 32))}}, "min is above max"),
        ({"shapes": {"x": (1, 2, 32)}}, "rank 3"),
        ({"shapes": {"x": (1, 31)}}, "fixes dimension 1 at 32"),
        ({"shapes": {"x": "1x32"}}, "whole numbers"),
        ({"samples": []}, "empty"),
        ({"samples": [{}]}, "lacks input 'x'"),
        ({"samples": [{"x": np.zeros((1, 32))}]}, "float64"),
        ({"shape": SHAPES}, "Did you mean 'shapes'"),
        ({"rules": "strict"}, "default, paddle"),
        ({"tellers": [object()]}, "instances of Teller"),
        ({"workspace": "lots"}, "such as 2G"),
    ],
)
def test_bad_options(options, cause, bundle):
    assert cause in refusal(PRODUCT, bundle, trtsub.OptionError, **options)


def test_options_as_people_type_them():
    report = trtsub.explain(
        PRODUCT, shapes=SHAPES, rules=" Paddle ", offload="ALL", cpu_ops="matmul, Sofmax"
    )
    assert layout(report) == ["cpu: y"]
    assert "'Sofmax'" in report.to_dict()["warnings"][0]


def test_every_form_of_model_is_taken_and_left_unchanged(tmp_path):
    before = PRODUCT.SerializeToString()
    for source in PRODUCT, gs.import_onnx(PRODUCT), saved_with_external_data(tmp_path / "é 模型"):
        assert layout(trtsub.explain(source, shapes=SHAPES)) == ["engine: y"]
    assert PRODUCT.SerializeToString() == before


def test_an_engine_that_onnx_runtime_cannot_stand_in_for_is_warned_of():
    proto = model(
        "(bool[2] x, bool[2] z) => (bool[2] y) { y = Where(x, z, x) }",
        opset=22,
    )
    assert "engine_0 has no fallback" in trtsub.explain(proto).to_dict()["warnings"][0]


@pytest.mark.parametrize("name", ["tolerance", "build_timeout", "device"])
def test_true_is_no_number(name, bundle):
    proto = model("(float[2] x) => (float[2] y) { y = Relu(x) }")
    with pytest.raises(trtsub.OptionError, match=f"{name} must be a"):
        trtsub.compile(proto, bundle, **{name: True})
