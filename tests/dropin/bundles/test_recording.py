"""`record` and `bundles`, and the set of requests that is kept."""

import tomllib

import numpy as np
import onnx
import pytest

import trtsub
from tests.dropin.engines.test_replay import save_with_data
from tests.dropin.test_session import OPTIONS, PROTO, ask, served
from tests.support import normal
from trtsub.dropin.bundles import recording
from trtsub.dropin.bundles.background_compiler import BackgroundCompiler
from trtsub.dropin.bundles.recording_folder import folder_for
from trtsub.dropin.kept_requests import KeptRequests
from trtsub.dropin.model_source import ModelSource


@pytest.fixture(autouse=True)
def no_compile(monkeypatch):
    monkeypatch.setattr(BackgroundCompiler, "start", lambda self: None)


def test_the_kept_requests_are_few_and_varied_and_have_the_extremes():
    kept, random = KeptRequests(8), np.random.default_rng(0)
    for number in range(2000):
        shape = {500: (1, 90), 900: (70, 1)}.get(number) or tuple(random.integers(2, 4, 2))
        kept.offer({"x": np.full(shape, number, np.float32)})
    numbers = sorted(each["x"].flat[0] for each in kept.all())
    assert len(numbers) == 8 and {500, 900} < set(numbers) and numbers[-1] > 1000


def test_models_of_one_name_are_recorded_apart_and_edits_are_kept(tmp_path):
    recorded = tmp_path / "recorded"
    for seed in 0, 1, 0:
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        path = save_with_data(normal(4, 4, seed=seed), folder)
        with trtsub.InferenceSession(path, record=recorded, precision="fp16", **OPTIONS) as session:
            for rows in range(1, 50):
                session.run(None, {"x": normal(rows, 4, seed=int(folder.name))})
        if seed:
            (recorded / "m/options.toml").write_text("# Mine")
    assert sorted(each.name for each in recorded.iterdir()) == ["m", "m-2"]
    assert len(list((recorded / "m/samples").iterdir())) == 32
    assert (recorded / "m/options.toml").read_text() == "# Mine"
    options = tomllib.loads((recorded / "m/options.new.toml").read_text())
    assert (options["precision"], options["shapes"]["x"][::2]) == ("fp16", [[1, 4], [196, 4]])
    onnx.checker.check_model(recorded / "m-2/model.onnx")


def test_a_bundle_serves_only_the_weights_that_it_was_compiled_from(tmp_path):
    path, bundles = save_with_data(normal(4, 4), tmp_path), tmp_path / "bundles"
    trtsub.compile(path, bundles / "any name", shapes={"x": (2, 4)}, **OPTIONS)
    with trtsub.InferenceSession(path, bundles=bundles) as session:
        ask(session, 2, PROTO)
        assert served(session) == (1, 0)
    (bundles / "any name/engine_0.plan").write_bytes(b"cut short")
    with pytest.warns(trtsub.FallbackWarning, match="No bundle in .* is damaged"):
        trtsub.InferenceSession(path, bundles=bundles, **OPTIONS).close()
    save_with_data(normal(4, 4, seed=1), tmp_path)
    with pytest.warns(trtsub.FallbackWarning, match="No bundle in .* was compiled from .*m.onnx.$"):
        trtsub.InferenceSession(path, bundles=bundles, **OPTIONS).close()
    with pytest.raises(trtsub.OptionError, match="no folder"):
        trtsub.InferenceSession(path, bundles=tmp_path / "absent")


def test_a_model_without_its_bundle_is_refused_if_bundles_are_required(tmp_path):
    path, bundles = save_with_data(normal(4, 4), tmp_path), tmp_path / "bundles"
    trtsub.compile(path, bundles / "m", shapes={"x": (2, 4)}, **OPTIONS)
    with trtsub.InferenceSession(path, bundles=bundles, require_bundles=True) as session:
        ask(session, 2, PROTO)
        assert served(session) == (1, 0)
    save_with_data(normal(4, 4, seed=1), tmp_path)
    with pytest.raises(trtsub.BundleError, match=r"No bundle in .* forbids a compile"):
        trtsub.InferenceSession(path, bundles=bundles, require_bundles=True)
    with pytest.raises(trtsub.OptionError, match="needs `bundles`"):
        trtsub.InferenceSession(path, require_bundles=True)


def record(path, parent, rows=2):
    recording._recorders.clear()
    with trtsub.InferenceSession(path, record=parent, dims={"N": (1, 99)}, **OPTIONS) as session:
        session.run(None, {"x": normal(rows, 4)})


def test_new_weights_take_the_place_of_the_old_and_keep_the_samples(tmp_path):
    for seed in 0, 1:
        record(path := save_with_data(normal(4, 4, seed=seed), tmp_path), tmp_path / "r", 2 + seed)
    (folder,) = (tmp_path / "r").iterdir()
    assert (folder / "w").read_bytes() == path.with_name("w").read_bytes()
    assert len(list((folder / "samples").iterdir())) == 2


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("model.onnx", "model"),
        ("rerank/onnx/model.onnx", "rerank-model"),
        ("models--acme--tiny/snapshots/" + "0f" * 20 + "/decoder_model.onnx", "tiny-decoder_model"),
        ("weights/détecteur.onnx", "détecteur"),
    ],
)
def test_a_folder_is_named_for_its_model(file, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(PROTO, file)
    record(file, "r")
    assert [each.name for each in (tmp_path / "r").iterdir()] == [name]


def test_a_recording_is_private_and_bounded_and_a_kill_leaves_nothing(tmp_path):
    path, folder = save_with_data(normal(4, 4), tmp_path), tmp_path / "r/m"
    (folder / "samples").mkdir(parents=True)
    (folder / ".draft").mkdir()
    (folder / ".draft/request.npz").write_bytes(b"torn")
    for worker in range(5):
        recorder = recording.Recorder(
            folder_for(ModelSource.of(path, None, None), folder.parent), {}, False
        )
        for number in range(50):
            recorder.note(
                {"x": normal(2 + (worker == number == 0), 4, seed=50 * worker + number)}, dict
            )
    files = list((folder / "samples").iterdir())
    assert len(files) == 32 and not (folder / ".draft").exists()
    assert {len(np.load(each)["x"]) for each in files} == {2, 3}
    assert {each.stat().st_mode & 0o077 for each in (folder, *files)} == {0}
