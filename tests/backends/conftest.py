"""The runtime's contract runs on the stand-in, and on a real GPU where there is one."""

from collections import Counter

import pytest

import trtsub
from tests import standin
from trtsub.backends.cuda import drivers
from trtsub.backends.runtime_protocol import NoDevice


class Counting:
    def __init__(self, inner, calls):
        self._inner, self._calls = inner, calls

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        self._calls[name] += callable(found)
        return found

    def __enter__(self):
        return self._inner.__enter__()

    def __exit__(self, *error):
        return self._inner.__exit__(*error)


class Rig:
    def __init__(self, driver, gpu, bundle):
        self.driver, self.gpu, self._bundle = driver, gpu, bundle
        self.calls = Counter()

    def load(self, proto, cuda_graphs=True, **options):
        self.report = trtsub.compile(proto, self._bundle, offload="all", **options)
        if self.gpu:
            self.gpu.know(self._bundle)
        return trtsub.load(
            self._bundle, driver=self.driver, fallback="error", cuda_graphs=cuda_graphs
        )


@pytest.fixture(
    params=[
        "cuda-bindings/stand-in for RTX",
        "cuda-bindings/stand-in for standard TensorRT",
        "pycuda/stand-in for standard TensorRT",
        *(pytest.param(f"{driver}/real", marks=pytest.mark.gpu) for driver in drivers.DRIVERS),
    ]
)
def rig(request, monkeypatch, bundle):
    driver, kind = request.param.split("/")
    gpu = None if kind == "real" else standin.install(monkeypatch, rtx="RTX" in kind)
    opener = drivers.open_device
    try:
        opener(driver, 0)
    except (NoDevice, trtsub.EngineError) as absent:
        pytest.skip(f"needs a GPU through {driver}: {absent}")
    made = Rig(driver, gpu, bundle)
    monkeypatch.setattr(drivers, "open_device", lambda *how: Counting(opener(*how), made.calls))
    yield made
    assert gpu is None or not gpu.leaks
