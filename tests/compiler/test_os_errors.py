"""An error of the system is blamed on the bundle only if it came from writing that."""

import errno

import pytest

import trtsub
from tests.support import model, random_feed

MODEL = model("(float[N] x) => (float[N] y) { y = Exp(x) }")


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "No such file or directory", "pictures/cat.png"),
        ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"),
    ],
)
def test_an_error_in_the_users_samples_is_not_blamed_on_the_bundle(error, bundle):
    def samples():
        yield random_feed(MODEL, N=4)
        raise error

    with pytest.raises(trtsub.Error, match=error.strerror) as raised:
        trtsub.compile(MODEL, bundle, samples=samples())
    assert "Cannot write" not in str(raised.value)


def test_a_bundle_that_cannot_be_written_is_still_called_so(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(trtsub.BundleError, match="Cannot write the bundle"):
        trtsub.compile(MODEL, tmp_path / "file/model.trtsub", shapes={"x": ((1,), (4,), (9,))})
