import io
import pickle
import zipfile
from functools import partial

import onnx
import onnxruntime
import pytest

import trtsub
from tests.support import layout, model, normal

PROTO = model("(float[2] x) => (float[2] y) { y = Exp(x) }")
TEXT = onnx.printer.to_text(PROTO)


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"")
    return data.getvalue()


def messages(path, tmp_path):
    calls = [
        partial(trtsub.compile, bundle=tmp_path / "out"),
        partial(trtsub.quantize, output=tmp_path / "out.onnx"),
        trtsub.explain,
        trtsub.load,
        trtsub.verify,
        trtsub.rebuild,
        trtsub.InferenceSession,
    ]
    found = set()
    for call in calls:
        with pytest.raises(trtsub.Error) as raised:
            call(path)
        found.add(str(raised.value))
    return found


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.onnx", zipped("archive/data.pkl"), "a PyTorch file"),
        ("a.bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        ("a.pkl", pickle.dumps({}), "a Python pickle"),
        ("a.onnx", b'\x08\0\0\0\0\0\0\0{"w":{}}', "a safetensors file"),
        ("a.onnx", b"ftrt\0\0\0\0", "a TensorRT plan"),
        ("a.JSON", b'{"base_code":{"magic":"pir"}}', "a Paddle model"),
        ("é.PDMODEL", b"\x0a\x02\x08\x00", "a Paddle model"),
        ("a.pdiparams", bytes(16), "a Paddle model"),
        ("a.pdparams", pickle.dumps({}), "a Paddle checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_entry_says_what_the_file_is(name, content, kind, tmp_path):
    (tmp_path / name).write_bytes(content)
    (message,) = messages(tmp_path / name, tmp_path)
    assert f"{name}' is {kind}" in message


def test_a_paddle_folder_and_a_real_plan(tmp_path, bundle):
    (folder := tmp_path / "inference").mkdir()
    (folder / "inference.pdiparams").touch()
    (message,) = messages(folder, tmp_path)
    assert "is a Paddle model" in message and "paddle2onnx --model_dir" in message
    trtsub.compile(PROTO, bundle)
    with pytest.raises(trtsub.ModelError, match="bytes is a TensorRT plan"):
        trtsub.explain((bundle / "engine_0.plan").read_bytes())


def test_an_ort_file_cannot_be_compiled_but_the_drop_in_serves_it(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "m.ort")
    onnxruntime.InferenceSession(PROTO.SerializeToString(), options)
    with pytest.raises(trtsub.ModelError, match=r"\.ort format"):
        trtsub.explain(path)
    with trtsub.InferenceSession(path, backend="openvino") as session:
        assert session.run(None, {"x": normal(2) * 0})[0].tolist() == [1, 1]


def test_onnx_is_taken_as_bytes_and_as_text_under_any_name(tmp_path):
    proto = onnx.ModelProto(producer_name="ORTModule")
    proto.MergeFrom(PROTO)
    (tmp_path / "m.pdmodel").write_bytes(proto.SerializeToString())
    (tmp_path / "m.txt").write_text(f"# Notes\n{TEXT}", "utf-8-sig", newline="\r\n")
    for source in proto.SerializeToString(), *tmp_path.glob("m.*"):
        assert layout(trtsub.explain(source)) == ["engine: y"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.replace("Exp", "Exp Exp").encode(), r"not valid ONNX text.*line: \d"),
        (TEXT.replace("[2]", f"[{10**30}]").encode(), "not valid ONNX text"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
    ids=["syntax", "range", "encoding"],
)
def test_bad_text(content, cause, tmp_path):
    (tmp_path / "m.ONNXTXT").write_bytes(content)
    with pytest.raises(trtsub.ModelError, match=cause):
        trtsub.explain(tmp_path / "m.ONNXTXT")


@pytest.mark.parametrize("name", ["model.onnx", "onnx/Modèle.ONNX"])
def test_a_folder_with_one_model_is_that_model(name, tmp_path):
    path = tmp_path / "export [1]" / name
    path.parent.mkdir(parents=True)
    proto = model("(float[2,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(proto, path, save_as_external_data=True, location="model.onnx_data")
    (tmp_path / "export [1]/config.json").write_text("{}")
    assert trtsub.explain(tmp_path / "export [1]").to_dict()["engines"] == 1
    bundle = tmp_path / "export [1]/model.trtsub"
    for _ in range(2):
        assert trtsub.compile(tmp_path / "export [1]", bundle).to_dict()["engines"] == 1
    with pytest.raises(trtsub.ModelError, match="is a bundle"):
        trtsub.compile(bundle, tmp_path / "again")


def test_a_folder_with_several_models_or_none_says_so(tmp_path):
    with pytest.raises(trtsub.ModelError, match=r"holds no \.onnx file"):
        trtsub.explain(tmp_path)
    for name in "encoder.onnx", "decoder.onnx":
        (tmp_path / name).touch()
    with pytest.raises(trtsub.ModelError, match=r"one of them: decoder\.onnx, encoder\.onnx"):
        trtsub.explain(tmp_path)
