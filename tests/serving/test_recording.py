"""`record` and `bundles`, and the set of requests that is kept."""

import tomllib

import numpy as np
import onnx
import pytest

import trtsub
from tests.serving.test_replay import save_with_data
from tests.serving.test_session import OPTIONS, PROTO, ask, served
from tests.support import normal
from trtsub.serving.background_compiler import BackgroundCompiler
from trtsub.serving.kept_requests import KeptRequests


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
    with pytest.warns(trtsub.FallbackWarning, match="No bundle in .* was compiled from m.onnx.$"):
        trtsub.InferenceSession(path, bundles=bundles, **OPTIONS).close()
    with pytest.raises(trtsub.OptionError, match="no folder"):
        trtsub.InferenceSession(path, bundles=tmp_path / "absent")
