"""DLPack capsules of memory that the host cannot read."""

import subprocess
import sys
import weakref

import numpy as np
import pytest

from trtsub.backends.cuda import dlpack

UNMAPPED = 1 << 48
DROPPED_WHILE_RAISING = """if True:
    import types, weakref, numpy as np
    from trtsub.backends.cuda import dlpack

    owners = []
    def capsule(**_):
        owners.append(weakref.ref(owner := np.arange(6)))
        return dlpack.write(dlpack.View(owner.ctypes.data, (6,), owner.dtype, None), (1, 0), owner)

    for make in capsule, lambda: np.from_dlpack(types.SimpleNamespace(__dlpack__=capsule)):
        try:
            make(), 1 / 0
        except ZeroDivisionError:
            print(owners.pop()() is None)"""


def test_a_capsule_may_be_dropped_while_an_exception_is_pending():
    done = subprocess.run(
        [sys.executable, "-c", DROPPED_WHILE_RAISING], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["True", "True"], "")


@pytest.mark.parametrize("dtype", ["float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize(("address", "shape"), [(UNMAPPED, (2, 3)), (UNMAPPED, ()), (0, (0, 3))])
def test_a_capsule_names_the_gpu_and_holds_its_owner(address, shape, dtype):
    alive = weakref.ref(owner := np.zeros(1))
    capsule = dlpack.write(dlpack.View(address, shape, np.dtype(dtype), None), (2, 3), owner)
    del owner
    view = dlpack.read(capsule)
    tensor = dlpack._Managed.from_address(dlpack._pointer_in(capsule, b"dltensor"))
    assert (view.address, view.shape, view.dtype) == (address, shape, dtype)
    assert (tensor.device_type, tensor.device_id) == (dlpack.CUDA, 3)
    assert alive() is not None
    del capsule
    assert alive() is None
