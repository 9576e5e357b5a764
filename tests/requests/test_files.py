import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import model, normal
from trtsub.cli import main

ONE = model("(float[N] x) => (float[N] y) { y = Neg(x) }")
TWO = model("(float[N] b, float[N] a) => (float[N] y) { y = Sub(b, a) }")


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for name, proto in ("one", ONE), ("two", TWO):
        trtsub.compile(
            proto, folder / name, backend="openvino", dims={"N": (1, 2, 9)}, cache_dir=False
        )
    return folder


def data_set(folder, *tensors):
    folder.mkdir(parents=True)
    for number, (name, array) in enumerate(tensors):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{number}.pb")
    (folder / "output_0.pb").write_bytes(b"unread")
    return folder


def run(bundle, inputs):
    """The output, or else the message."""
    out = inputs.parent / "out"
    result = CliRunner().invoke(
        main, ["run", str(bundle), "--inputs", str(inputs), "--outputs", str(out)]
    )
    return result.stderr if result.exit_code else np.load(out)["y"].tolist()


@pytest.mark.parametrize(("save", "name"), [(np.save, "é 1.NPY"), (np.savez, "in.npz")])
def test_an_array_with_no_name(save, name, bundles, tmp_path):
    with (path := tmp_path / name).open("wb") as file:
        save(file, np.float32([1, 2]))
    assert trtsub.verify(bundles / "one", tmp_path).requests == 1
    assert run(bundles / "one", path) == [-1, -2]
    assert "for a model with one input. This model takes: b, a" in run(bundles / "two", path)


def test_an_input_may_be_called_what_numpy_calls_the_unnamed(tmp_path):
    proto = model("(float[N] x, float[N] arr_0) => (float[N] y) { y = Sub(x, arr_0) }")
    np.savez(tmp_path / "in.npz", normal(3), x=normal(3))
    assert trtsub.explain(proto, samples=tmp_path).to_dict()["ranges"][0]["points"][0] == [3]


def test_tensors_go_by_name_or_else_by_position(bundles, tmp_path):
    five, one, two = np.float32([5]), np.float32([1]), bundles / "two"
    assert run(two, data_set(tmp_path / "a", ("", five), ("", one))) == [4]
    assert run(two, data_set(tmp_path / "b", ("a", five), ("b", one))) == [-4]
    assert "given twice" in run(two, data_set(tmp_path / "c", ("a", five), ("", one)))
    assert "Two tensors" in run(two, data_set(tmp_path / "d", ("a", five), ("a", one)))
    assert "input_1.pb has no name" in run(bundles / "one", tmp_path / "a")
    assert "Give its folder" in run(two, tmp_path / "a/input_0.pb")


def test_a_folder_of_data_sets(bundles, tmp_path, caplog):
    for size in 2, 3, 7:
        data_set(tmp_path / f"test_data_set_{size}", ("", normal(size)))
    np.save(tmp_path / "labels.npy", [1])
    ranges = trtsub.explain(ONE, samples=tmp_path).to_dict()["ranges"]
    assert (ranges[0]["points"], "Left out: labels.npy" in caplog.text) == ([[2], [3], [7]], True)
    assert trtsub.verify(bundles / "one", tmp_path).requests == 3
    assert "run answers one request" in run(bundles / "one", tmp_path)


def test_files_that_hold_no_plain_array(bundles, tmp_path):
    np.save(tmp_path / "dict.npy", {"x": 1})
    assert "not an .npy file of a plain array" in run(bundles / "one", tmp_path / "dict.npy")
    folder = data_set(tmp_path / "set")
    (folder / "input_0.pb").write_bytes(
        onnx.numpy_helper.from_list([normal(2)], "x").SerializeToString()
    )
    assert "holds no tensor" in run(bundles / "one", folder)


def test_running_an_npy_file_imports_no_onnx(bundles, tmp_path):
    np.save(tmp_path / "in.npy", normal(2))
    script = "import sys; from trtsub.cli import main; main.invoke(main.make_context('', sys.argv[1:])); assert 'onnx' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, "run", bundles / "one", "--inputs", tmp_path / "in.npy"],
        check=True,
    )
