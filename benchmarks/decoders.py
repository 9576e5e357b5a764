"""The bytes that a decoder's step moves on TensorRT-RTX, and SmolLM2's speed and perplexity.

python -m benchmarks.decoders [bytes] [exports] [weights] [speed] [calibration]
"""

import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import trtsub
from benchmarks import exports, genai_exports
from benchmarks.downloads import made_once
from benchmarks.generation import in_a_plain_loop, in_a_sequence
from benchmarks.large_model import peak_bytes
from benchmarks.measure import by_turns, hardware, seconds, show
from benchmarks.traffic import of_an_engine
from tests.support import segments
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import simulated_session

CONTEXT = 2048
_SIZES = {"hidden_size": 1024, "num_attention_heads": 16}
_SIZES |= {"intermediate_size": 2816, "vocab_size": 8000, "max_position_embeddings": CONTEXT}
_ARCHITECTURES = {
    "Llama": {"num_key_value_heads": 4},
    "Qwen3": {"num_key_value_heads": 8, "head_dim": 128},
    "Gemma": {"num_key_value_heads": 1, "head_dim": 128},
    "Phi": {},
    "GPT2": {},
}


def _random_decoder(name, path, layers=2):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(
        **_SIZES | _ARCHITECTURES[name], num_hidden_layers=layers
    )
    exports.decoder_with_cache(transformers.AutoModelForCausalLM.from_config(config).eval(), path)


def one_token(path, bundle, precision, **options):
    """The report, and the traffic of one token on a full cache."""
    options |= {"backend": "tensorrt-rtx", "target": "8.9", "cache_dir": False}
    options["weight_only"] = "+" in precision
    report = trtsub.compile(path, bundle, context=CONTEXT, precision=precision, **options)
    (engine,) = segments(report)
    assert engine["engine"]["cache"], report
    return report.to_dict(), of_an_engine(bundle, engine)


def _floor(path, report):
    """The weights of its products and its cache, in fp16. A product uses each weight twice."""
    nodes = report["segments"][0]["nodes"]
    graph = onnx.load(path, load_external_data=False).graph
    weights = {each.name for each in graph.initializer}
    weights |= {node.output[0] for node in graph.node if weights.issuperset(node.input)}
    layers = {
        n.name for n in graph.node if n.op_type in ("Gemm", "MatMul") and n.input[1] in weights
    }
    caches = report["segments"][0]["engine"]["cache"]["caches"]
    cached = sum(math.prod(report["tensors"][name]["shape"][1]) for name in caches)
    return sum(each["flops"] for each in nodes if each["name"] in layers) + 2 * cached


def step_bytes(folder):
    rows = []
    for name in _ARCHITECTURES:
        path = made_once(partial(_random_decoder, name), f"decoder-{name}")()
        report, found = one_token(path, folder / "bundle", "fp16")
        floor, kernels = _floor(path, report), report["segments"][0]["kernels"]["count"]
        rows.append((name, kernels, f"{found.moved / 1e6:.1f}", f"{found.moved / floor:.3f}"))
    title = f"One token on a cache of {CONTEXT}, in fp16. Bytes are estimates, and no times."
    show(title, ("Two layers of", "Kernels", "MB", "Over the floor"), rows)


def _kept_in_place(path, bundle, **options):
    """Whether the engine keeps the cache, and the bundle passes `verify`. Otherwise, why not."""
    options |= {"context": 64, "dims": {"batch_size": (1, 1, 2)}, "cache_dir": False}
    try:
        report = trtsub.compile(path, bundle, offload="all", **options).to_dict()
    except trtsub.Error as error:
        return f"refused: {error}"
    if not any(each["engine"] and each["engine"]["cache"] for each in report["segments"]):
        return f"no: {report['warnings']}"
    if not (result := trtsub.verify(bundle)).ok or result.fallbacks:
        return "FAILS verify"
    return f"yes, but {why}" if (why := report["why_sequences_run_apart"]) else "yes"


def genai(folder, names=genai_exports.ARCHITECTURES):
    rows = []
    for name in names:
        paths = [genai_exports.export(name, each) for each in genai_exports.PROVIDERS]
        found = [
            _kept_in_place(e, folder / "b", backend="tensorrt-rtx", target="8.9") for e in paths
        ]
        rows.append((name, *found, _kept_in_place(paths[0], folder / "b", backend="openvino")))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = "Model", *genai_exports.PROVIDERS, "cpu, on OpenVINO"
    show("onnxruntime-genai's exports on TensorRT-RTX: is the cache in place?", header, rows)


def _perplexity(session):
    """On 512 tokens of Python's reference manual, which every installation has."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    text = " ".join(topics["objects"].split())
    ids = AutoTokenizer.from_pretrained(exports.SMOLLM2).encode(text)[:513]
    with session, session.sequence() as steps:
        (logits,) = steps.run([session.get_outputs()[0].name], {"input_ids": np.array([ids[:-1]])})
    chosen = logits[0, np.arange(len(ids) - 1), ids[1:]]
    return math.exp((np.logaddexp.reduce(logits[0], 1) - chosen).mean())


def narrow_weights(folder, precisions=("fp16", "int8+fp16", "int4+fp16")):
    rows, path, bundle = [], exports.smollm2(), folder / "bundle"
    for precision in precisions:
        report, found = one_token(path, bundle, precision)
        floor, accuracy = _floor(path, report), report["accuracy"]
        short = found.moved - found.caches * (1 - 128 / CONTEXT)
        sizes = (f"{each / 1e6:.0f}" for each in (found.moved, short, found.weights, floor))
        perplexity = _perplexity(simulated_session(Bundle(bundle), Cpu()))
        guard = accuracy["tolerance"], len(accuracy["raised"]), f"{accuracy['error']:.2g}"
        rows.append((precision, *sizes, *guard, f"{perplexity:.2f}"))
        print(*rows[-1], file=sys.stderr, flush=True)
    header = "MB", "MB at 128", "Weights", "fp16's floor", "Limit", "Raised", "KL divergence"
    show(
        "One token of SmolLM2. Bytes are estimates, and no times.",
        ("Precision", *header, "Perplexity"),
        rows,
    )


def speed(folder, count=48):
    rows, path, prompt = [], exports.smollm2(), [504, 1463, 282, 260, 16939, 4251]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    theirs = partial(in_a_plain_loop, onnxruntime.InferenceSession(path, options), prompt, count)
    for precision in "fp32", "fp16":
        trtsub.compile(path, folder / "b", backend="openvino", context=CONTEXT, precision=precision)
        with trtsub.load(folder / "b", fallback="error", threads=1) as session:
            ours = partial(in_a_sequence, session, prompt, count)
            taken = by_turns({each: partial(seconds, each) for each in (ours, theirs)}, 5)
            speeds = f"{count / taken[ours]:.1f}", f"{taken[theirs] / taken[ours]:.2f}"
            rows.append((precision, *speeds, ours() == theirs()))
    header = "Precision", "Tokens a second", "Over ONNX Runtime's", "Same tokens"
    show(f"SmolLM2 on OpenVINO, with one thread of {hardware()}", header, rows)


def calibration(folder):
    """What int4 adds to a compile: the same decoder in fp16 is the baseline. Neither is judged."""
    rows = []
    for layers in 2, 8:
        path = made_once(
            partial(_random_decoder, "Llama", layers=layers), f"decoder-Llama-{layers}"
        )()
        count = sum(
            math.prod(e.dims) for e in onnx.load(path, load_external_data=False).graph.initializer
        )
        for precision in "fp16", "int4+fp16":
            line = f"compile {path} -o b --context 256 --precision {precision} --tolerance inf"
            start = time.perf_counter()
            peak = peak_bytes(f"{line} --backend tensorrt-rtx --no-cache --no-check", folder)
            taken = f"{time.perf_counter() - start:.0f}", f"{peak / 1e6:.0f}"
            rows.append((f"{count / 1e6:.0f}", precision, *taken))
    show("Compiling a random Llama", ("Million weights", "Precision", "Seconds", "Peak MB"), rows)


if __name__ == "__main__":
    sections = {"bytes": step_bytes, "exports": genai, "weights": narrow_weights, "speed": speed}
    sections["calibration"] = calibration
    for each in sys.argv[1:] or sections:
        with tempfile.TemporaryDirectory() as holder:
            sections[each](Path(holder))
