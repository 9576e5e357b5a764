import onnx
import onnxruntime
import pytest

import trtsub
from tests.support import assert_same, layout, model, normal, reference, segments

WEIGHT = normal(64, 64)
FIRST = model(
    "(float[2,64] x) => (float[2,64] y) { a = MatMul(x, w)  c = Cos(a)  y = MatMul(c, w) }",
    w=WEIGHT,
)
SECOND = model("(float[2,64] x) => (float[2,64] y) { y = Relu(x) }")


def test_sources_stand_alone_and_the_weights_are_stored_once(bundle):
    report = trtsub.compile(FIRST, bundle, cpu_ops="Cos", offload="all")
    values = {"x": normal(2, 64)}
    for segment in segments(report):
        # A CPU segment takes any rank at a cut, and the checker wants one.
        if segment["plan"]:
            onnx.checker.check_model(bundle / segment["source"], full_check=True)
        session = onnxruntime.InferenceSession(bundle / segment["source"])
        results = session.run(
            segment["outputs"], {name: values[name] for name in segment["inputs"]}
        )
        values.update(zip(segment["outputs"], results, strict=True))
    assert_same([values["y"]], reference(FIRST, {"x": values["x"]}))
    assert [path.stat().st_size for path in bundle.glob("*.bin")] == [WEIGHT.nbytes]
    assert (bundle / segments(report)[0]["plan"]).stat().st_size > WEIGHT.nbytes
    assert trtsub.explain(bundle).to_dict() == report.to_dict()


def test_an_older_bundle_is_replaced_under_a_live_session(bundle, no_gpu):
    trtsub.compile(FIRST, bundle, cpu_ops="Cos", offload="all")
    with trtsub.load(bundle, fallback="silent") as session:
        trtsub.compile(SECOND, bundle)
        feed = {"x": normal(2, 64)}
        assert_same(session.run(None, feed), reference(FIRST, feed))
    assert layout(trtsub.explain(bundle)) == ["engine: y"]
    assert not list(bundle.glob("cpu_*")) and not list(bundle.parent.glob(".*"))


def test_a_failed_compile_leaves_the_older_bundle(bundle):
    trtsub.compile(SECOND, bundle)
    with pytest.raises(trtsub.CompileError):
        trtsub.compile(FIRST, bundle, cpu_ops="Cos", require_full=True)
    assert layout(trtsub.explain(bundle)) == ["engine: y"]


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_is_something_else_is_left_alone(name, bundle):
    bundle.mkdir()
    (bundle / name).write_text('{"name": "mine"}')
    with pytest.raises(trtsub.BundleError, match="not a bundle"):
        trtsub.compile(SECOND, bundle)
    assert (bundle / name).read_text() == '{"name": "mine"}'


def test_a_file_or_a_bundle_with_the_users_files_in_it_is_left_alone(bundle, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(trtsub.BundleError, match="not a bundle"):
        trtsub.compile(SECOND, tmp_path / "file")
    trtsub.compile(SECOND, bundle)
    (bundle / "inputs.npz").write_text("mine")
    with pytest.raises(trtsub.BundleError, match=r"inputs\.npz"):
        trtsub.compile(SECOND, bundle)
