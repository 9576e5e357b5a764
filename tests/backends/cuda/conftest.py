"""These tests need no engine, so they run on a card that TensorRT refuses."""

import pytest

import trtsub
from tests.backends.device_memory import DeviceMemory
from trtsub.backends.cuda.drivers import DRIVERS, open_device
from trtsub.backends.runtime_protocol import NoDevice


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def stand_in(request):
    """None for a real GPU."""
    return request.getfixturevalue("gpu") if request.param == "stand-in" else None


@pytest.fixture(params=DRIVERS)
def card(request, stand_in):
    try:
        return open_device(request.param, 0)
    except (NoDevice, trtsub.EngineError) as absent:
        pytest.skip(f"needs a GPU through {request.param}: {absent}")


@pytest.fixture
def memory(card):
    with DeviceMemory(card) as owned:
        yield owned
