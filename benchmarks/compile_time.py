"""What a compile costs beyond TensorRT's own work, and how it grows with the graph."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx as trt

import trtsub
from benchmarks.downloads import export, made_once
from benchmarks.exports import wrapped
from benchmarks.measure import by_turns, hardware, seconds, show
from benchmarks.zoo import MODELS
from trtsub.backends.spare_child import spare

LOGGER = trt.Logger(trt.Logger.INTERNAL_ERROR)


def bare_build(path, shapes):
    builder = trt.Builder(LOGGER)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, LOGGER)
    assert parser.parse_from_file(str(path))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)
    for name, points in shapes.items():
        profile.set_shape(name, *points)
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None


def cold(action):
    """Its seconds, with the start of a new worker process among them."""
    spare.discard()
    return seconds(action)


def overhead(name, folder):
    model = MODELS[name]
    options = {"shapes": model.shapes, "backend": "tensorrt-rtx", "cache_dir": False}
    ours = partial(trtsub.compile, model.path(), folder / name, **options)
    bare = partial(bare_build, model.path(), model.shapes)
    taken = by_turns({"bare": partial(seconds, bare), "ours": partial(cold, ours)}, rounds=5)
    return name, *(f"{each:.2f}" for each in (*taken.values(), taken["ours"] / taken["bare"]))


def ladder(count):
    """Residual blocks, with one node in every 500 for the CPU."""
    lines = (
        f"a{n} = {'Cos' if n % 250 == 249 else 'Tanh'}(t{n})  t{n + 1} = Add(a{n}, t{n})"
        for n in range(count // 2)
    )
    graph = f"g (float[8,8] t0) => (float[8,8] t{count // 2}) {{ {' '.join(lines)} }}"
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')


def growth():
    options = {"cpu_ops": "Cos", "offload": "all", "cache_dir": False}
    timers = {
        count: partial(seconds, partial(trtsub.explain, ladder(count), **options))
        for count in (5_000, 50_000)
    }
    # With a worker that is running already, whose start would flatter the ratio.
    timers[5_000]()
    small, large = by_turns(timers, rounds=5).values()
    return f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"


def chain(segments):
    """Every second segment is one Det, which OpenVINO's reader refuses."""
    lines = (
        f"a{n} = Tanh(t{n})  d{n} = Det(a{n})  t{n + 1} = Add(a{n}, d{n})"
        for n in range(segments // 2)
    )
    graph = f"g (float[8,8] t0) => (float[8,8] t{segments // 2}) {{ {' '.join(lines)} }}"
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')


def growth_with_cuts(folder, rounds=3):
    options = {"backend": "openvino", "offload": "all", "cache_dir": False}
    commands = {
        "explain": trtsub.explain,
        "compile": partial(trtsub.compile, bundle=folder / "chain"),
    }
    for name, command in commands.items():
        for cause, cpu_ops in ("the reader", ()), ("cpu_ops", "Det"):
            run = partial(command, cpu_ops=cpu_ops, **options)
            timers = {count: partial(seconds, partial(run, chain(count))) for count in (30, 300)}
            timers[30]()
            small, large = by_turns(timers, rounds=rounds).values()
            yield name, cause, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"


def _transformer(layers, path):
    """A narrow GPT-2, with random weights."""
    import torch
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(0)
    model = GPT2Model(GPT2Config(n_layer=layers, n_embd=512, n_head=8, vocab_size=8000))
    module = wrapped(model, lambda m, ids: m(ids, use_cache=False).last_hidden_state)
    export(module, {"input_ids": np.ones((1, 128), np.int64)}, path)


def growth_with_depth(folder):
    options = {"precision": "fp16", "backend": "tensorrt-rtx", "cache_dir": False}
    paths = {n: made_once(partial(_transformer, n), f"transformer-{n}")() for n in (12, 24)}
    timers = {
        layers: partial(cold, partial(trtsub.compile, path, folder / "deep", **options))
        for layers, path in paths.items()
    }
    small, large = by_turns(timers, rounds=3).values()
    return f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"


def main():
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        names = "minilm", "ocr-det", "ocr-rec", "resnet", "whisper-encoder"
        rows = [overhead(name, Path(folder)) for name in names]
        cuts, depth = list(growth_with_cuts(Path(folder))), growth_with_depth(Path(folder))
    show("In fp16, in seconds (target: 2.5)", ("12 layers", "24 layers", "Ratio"), [depth])
    show("Compile time, in seconds (target: 2.5)", ("Model", "Bare", "trtsub", "Ratio"), rows)
    show("explain, in seconds (target: 13)", ("5,000 nodes", "50,000 nodes", "Ratio"), [growth()])
    header = "Command", "Refused by", "30 segments", "300 segments", "Ratio"
    show("On OpenVINO, in seconds (target: 13)", header, cuts)


if __name__ == "__main__":
    main()
