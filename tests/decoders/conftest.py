import pytest

import trtsub
from tests import standin
from tests.support import segments


class Decoders:
    """Compiles with a context, and loads with no fallback allowed."""

    def __init__(self, backend, gpu, bundle):
        self.backend, self.gpu, self.bundle = backend, gpu, bundle

    def load(self, proto, batch=1, context=40, fallback="error", **options):
        options |= {"dims": {"batch": (1, 1, batch)}, "backend": self.backend}
        self.report = trtsub.compile(proto, self.bundle, context=context, **options)
        if self.gpu:
            self.gpu.know(self.bundle)
        return trtsub.load(self.bundle, fallback=fallback, concurrency=2, cuda_graphs=True)

    @property
    def cache(self):
        """What the report says of the one engine that keeps the cache."""
        engines = (each["engine"] for each in segments(self.report) if each["engine"])
        (found,) = [each["cache"] for each in engines if each["cache"]]
        return found


@pytest.fixture(params=["tensorrt-rtx", "openvino"])
def decoders(request, monkeypatch, bundle):
    gpu = None if request.param == "openvino" else standin.install(monkeypatch, rtx=False)
    yield Decoders(request.param, gpu, bundle)
    assert gpu is None or not gpu.leaks
