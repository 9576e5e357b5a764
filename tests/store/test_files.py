import numpy as np
import pytest

import trtsub
from trtsub.requests.files import read_npz, write_npz


def test_a_write_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "out.npz"
    write_npz(path, {"y": np.ones(2)})

    def full(file, array):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", full)
    with pytest.raises(OSError, match=r"No space.*out\.npz"):
        write_npz(path, {"y": np.zeros(9)})
    assert (read_npz(path)["y"].tolist(), list(tmp_path.iterdir())) == ([1, 1], [path])


def test_a_damaged_archive_gets_one_message(tmp_path):
    path = tmp_path / "in.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).random(128, "f"))
    whole = path.read_bytes()
    for start in range(0, len(whole), 7):
        path.write_bytes(whole[:start] + b"\xff" * 15 + whole[start + 15 :])
        try:
            assert isinstance(read_npz(path), dict)
        except trtsub.RequestError as error:
            assert "in.npz" in str(error)
