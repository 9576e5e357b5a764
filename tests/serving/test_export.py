"""What `trtsub export` writes, and what it refuses."""

import errno
from pathlib import Path

import pytest
from click.testing import CliRunner

import trtsub
from tests.support import model, normal, runs
from trtsub.bundle.manifest import ProfileEntry
from trtsub.bundle.reading import read_manifest
from trtsub.cli import main
from trtsub.serving import triton_export
from trtsub.serving.triton_config import config_text

NEG = "(float[N,4] x) => (float[N,4] y) { y = Neg(x) }"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(line):
    return CliRunner().invoke(main, f"export {line}", catch_exceptions=False)


def compile_(text=NEG, **options):
    ranges = {"shapes": {"x": ((1, 4), (2, 4), (8, 4))}} if "[N" in text else {}
    options = {"backend": "openvino", "offload": "all", "check": False} | ranges | options
    trtsub.compile(model(text), "m.trtsub", **options)


def refusal(line="m.trtsub --triton repo"):
    before = contents()
    result = export(line)
    assert (result.exit_code, contents()) == (1, before)
    return " ".join(result.stderr.split())


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def config():
    return Path("repo/m/config.pbtxt").read_text().splitlines()[1:]


def test_the_configuration_comes_from_the_manifest():
    compile_()
    assert "the model 'm'" in export("m.trtsub/ --triton repo").stdout
    assert config()[:5] == [
        'backend: "python"',
        "max_batch_size: 0",
        'input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] }',
        'output { name: "y" data_type: TYPE_FP32 dims: [-1, 4] }',
        "instance_group { kind: KIND_CPU count: 1 }",
    ]
    export("m.trtsub --triton repo --name ' m ' --batch --instances 3")
    assert config()[1:6] == [
        "max_batch_size: 8",
        'input { name: "x" data_type: TYPE_FP32 dims: [4] }',
        'output { name: "y" data_type: TYPE_FP32 dims: [4] }',
        "dynamic_batching { }",
        "instance_group { kind: KIND_CPU count: 3 }",
    ]


def test_a_rank_that_only_the_range_tells():
    compile_("(float[] x) => (float[] y) { y = Neg(x) }", shapes={"x": (2, 3)})
    export("m.trtsub --triton repo")
    assert [line.endswith("dims: [-1, -1] }") for line in config()[2:4]] == [True, True]
    compile_("(float[N,4] x) => (float[] y) { y = Squeeze(x) }")
    assert "'y', whose rank is unknown" in refusal()


def test_a_batch_fits_every_profile():
    compile_()
    manifest = read_manifest(Path("m.trtsub"))
    spans = {"few": ([1, 4], [1, 4], [3, 4]), "many": ([6, 4], [6, 4], [8, 4])}
    profiles = {name: ProfileEntry(shapes={"x": span}) for name, span in spans.items()}
    program = manifest.program.with_changes(
        lambda segment: {"engine": segment.engine.model_copy(update={"profiles": profiles})}
    )
    manifest = manifest.model_copy(update={"program": program})
    assert "max_batch_size: 3\n" in config_text(manifest, True, 1, {})


def test_tensorrt_engines_ask_for_a_gpu():
    compile_(backend="auto")
    export("m.trtsub --triton repo")
    assert "instance_group { kind: KIND_GPU count: 1 }" in config()


def test_exporting_again_replaces_its_own_and_keeps_the_rest():
    compile_()
    export("m.trtsub --triton repo")
    kept = [Path("repo/m/labels.txt"), Path("repo/m/1/notes.txt")]
    for path in kept:
        path.write_text("mine")
    compile_(NEG.replace("Neg", "Abs"))
    for source in "m.trtsub", "repo/m/1/model.trtsub --name m":
        assert export(f"{source} --triton repo").exit_code == 0
    assert [path.read_text() for path in kept] == ["mine", "mine"]
    with trtsub.load("repo/m/1/model.trtsub", fallback="error") as session:
        assert (session.run(None, {"x": normal(2, 4)})[0] == abs(normal(2, 4))).all()
        assert runs(session) == {"engine_0": (1, 0)}


@pytest.mark.parametrize("file", ["config.pbtxt", "1/model.py", "1/model.trtsub/notes.txt"])
def test_an_edit_is_never_lost(file):
    compile_()
    export("m.trtsub --triton repo")
    with Path("repo/m", file).open("a") as opened:
        opened.write("# mine\n")
    assert Path(file).name in refusal("m.trtsub --triton repo --batch")


@pytest.mark.parametrize("file", ["repo", "repo/m", "repo/m/config.pbtxt", "repo/m/1/model.onnx"])
def test_another_model_is_left_alone(file):
    compile_()
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("mine")
    assert ("is a file" if file == "repo" else "left alone") in refusal()


def test_a_failure_leaves_no_half_model(monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    compile_()
    Path("repo").mkdir()
    monkeypatch.setattr(triton_export, "publish", fill_the_disk)
    assert "No space left" in refusal()


def test_paths_that_triton_cannot_use_are_named():
    compile_()
    Path("m.trtsub").rename("modèle 1.trtsub")
    assert "'modèle 1'. Give a --name" in refusal("'modèle 1.trtsub' --triton repo")
    for repository, warning in ("repo", ""), ("dépôt", "path has 'é'"), ("a b", "path has ' '"):
        result = export(f"'modèle 1.trtsub' --triton '{repository}' --name m")
        assert Path(repository, "m/config.pbtxt").is_file()
        assert warning in result.stderr if warning else not result.stderr


def test_mistaken_flags():
    compile_()
    for name in "../up", "a b", "a;b", "é", ".hidden", "":
        assert "cannot load a model named" in refusal(f"m.trtsub --triton repo --name '{name}'")
    assert "Unknown fallback" in refusal("m.trtsub --triton repo --fallback never")
    assert "instances must be" in refusal("m.trtsub --triton repo --instances 0")
    assert "does not exist" in refusal("missing --triton repo")


@pytest.mark.parametrize(
    ("text", "options", "why"),
    [
        ("(float[2,4] x) => (float[2,4] y) { y = Neg(x) }", {}, "'x' has no dynamic first axis"),
        ("(float[N,4] x) => (float y) { y = ReduceSum<keepdims=0>(x) }", {}, "'y' has no dynamic first axis"),
        ("(float[N,4] x) => (float[M,4] y) { y = Concat<axis=0>(x, x) }", {}, "1 to 8 in 'x', and 2 to 16 in 'y'"),
        (NEG, {"shapes": {"x": (1, 4)}}, "at most 1 row"),
    ],
)  # fmt: skip
def test_a_bundle_that_cannot_batch(text, options, why):
    compile_(text, **options)
    assert why in refusal("m.trtsub --triton repo --batch")
    assert export("m.trtsub --triton repo").exit_code == 0


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "'x', which is a tensor(string)"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "'y', which is a seq"),
    ],
)
def test_a_type_that_triton_cannot_serve(text, why):
    compile_(text)
    assert why in refusal()
