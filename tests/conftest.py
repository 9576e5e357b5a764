import gc
import re
from functools import partial
from importlib.util import find_spec

import onnx
import pytest

import trtsub
from tests import standin
from tests.standin import builds
from tests.support import assert_same, complaints, random_feed, reference
from trtsub.backends.cuda.drivers import open_device
from trtsub.backends.runtime_protocol import NoDevice

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests: a GPU host may lack what others need."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return (
            not re.search(r"mark\.gpu|\brig\b|\bcard\b", collection_path.read_text("utf-8")) or None
        )
    return None


@pytest.fixture(autouse=True, scope="session")
def watched_builds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        builds.watch(monkeypatch, tmp_path_factory.mktemp("builds"))
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "model.trtsub"


@pytest.fixture
def gpu(monkeypatch):
    """The stand-in. Everything must have been freed by the end of the test."""
    installed = standin.install(monkeypatch)
    yield installed
    if installed.leaks:
        gc.collect()
    assert not installed.leaks


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Takes faults, and sets up a machine on which every process has the stand-in."""
    from tests.standin.machine import set_up

    return partial(set_up, monkeypatch, tmp_path / "machine")


@pytest.fixture
def no_gpu():
    try:
        open_device("cuda-bindings", 0)
    except NoDevice:
        return
    pytest.skip("this is about machines without a GPU")


@pytest.fixture
def offload(bundle, gpu):
    """Compiles with the real builder, and checks the numbers on the stand-in with no fallback."""

    def compile_and_check(proto, feeds=None, within=1e-4, **options):
        report = trtsub.compile(proto, bundle, **{"offload": "all", "cache_dir": False} | options)
        gpu.know(bundle)
        with trtsub.load(bundle, fallback="error") as session:
            for feed in feeds or [random_feed(proto)]:
                assert_same(session.run(None, feed), reference(proto, feed), within)
        return report

    return compile_and_check


@pytest.fixture
def wholly(offload, bundle):
    """As `offload`, and the model must be one engine of valid ONNX, by way of `converter`."""

    def compile_and_check(proto, converter=None, feeds=None, **options):
        report = offload(proto, feeds, require_full=True, **options)
        (engine,) = report.to_dict()["segments"]
        assert converter is None or any(converter in node["converters"] for node in engine["nodes"])
        assert complaints(report) == []
        onnx.checker.check_model(bundle / engine["source"])
        return report

    return compile_and_check
