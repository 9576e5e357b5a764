"""Peak memory on a generated model of 2.5 GB, summed over trtsub and its builder's process."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.downloads import CACHE
from benchmarks.measure import show

WIDTH, LAYERS = 4096, 38


def generate(folder):
    """Writes the weights one at a time. Returns their size, and the right output for ones."""
    lines = " ".join(f"m{n} = MatMul(t{n}, w{n})  t{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    graph = f"g (float[1,{WIDTH}] t0) => (float[1,{WIDTH}] t{LAYERS}) {{ {lines} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    generator, state = np.random.default_rng(0), np.ones((1, WIDTH), np.float32)
    np.savez(folder / "in.npz", t0=state)
    with (folder / "weights").open("wb") as out:
        for n in range(LAYERS):
            weight = generator.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            where = {"location": "weights", "offset": out.tell(), "length": weight.nbytes}
            for key, value in where.items():
                tensor.external_data.add(key=key, value=str(value))
            out.write(weight.data)
            state = np.tanh(state @ weight)
    onnx.save(model, folder / "model.onnx")
    return (folder / "weights").stat().st_size, state


def peak_bytes(line, folder):
    command = [sys.executable, "-m", "trtsub", *line.split()]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = (process, *process.children(recursive=True))
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.01)
    assert process.returncode == 0
    return peak


def main():
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name)
        size, expected = generate(folder)
        peaks = {
            line.split()[0]: peak_bytes(line, folder)
            for line in (
                "explain model.onnx --no-cache",
                "compile model.onnx -o large.trtsub --require-full --no-cache",
                "run large.trtsub --inputs in.npz --outputs out.npz",
            )
        }
        np.testing.assert_allclose(np.load(folder / "out.npz")[f"t{LAYERS}"], expected, atol=1e-3)
    rows = [(name, f"{peak / 1e9:.2f}", f"{peak / size:.2f}") for name, peak in peaks.items()]
    show(f"A model of {size / 1e9:.2f} GB (target: 3.5)", ("Command", "Peak GB", "Ratio"), rows)


if __name__ == "__main__":
    main()
