"""The bytes that a decoder's step moves on TensorRT-RTX, and SmolLM2's speed and perplexity.

python -m benchmarks.decoders [bytes] [exports] [weights] [speed] [together] [bytes-together]
"""

import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import trtsub
from benchmarks import exports, genai_exports
from benchmarks.downloads import made_once
from benchmarks.generation import in_a_plain_loop, in_a_sequence
from benchmarks.measure import by_turns, hardware, seconds, show
from benchmarks.traffic import of_an_engine
from tests.support import segments
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import SimulatedRunner, simulated_session

CONTEXT = 2048
_SIZES = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16}
_SIZES |= {"intermediate_size": 2816, "vocab_size": 8000, "max_position_embeddings": CONTEXT}
_ARCHITECTURES = {
    "Llama": {"num_key_value_heads": 4},
    "Qwen3": {"num_key_value_heads": 8, "head_dim": 128},
    "Gemma": {"num_key_value_heads": 1, "head_dim": 128},
    "Phi": {},
    "GPT2": {},
}


def _random_decoder(name, path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**_SIZES | _ARCHITECTURES[name])
    exports.decoder_with_cache(transformers.AutoModelForCausalLM.from_config(config).eval(), path)


def _step(path, bundle, precision, **options):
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
        report, found = _step(path, folder / "bundle", "fp16")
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
        report, found = _step(path, bundle, precision)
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


def _batch_of(path, most):
    label = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape.dim[0]
    return {label.dim_param: (1, most, most)}


def together(folder, users=4, count=24):
    """Each user has a prompt of another length, and then gets `count` tokens."""
    rows, path, bundle = [], exports.smollm2(), folder / "b"
    trtsub.compile(path, bundle, backend="openvino", context=CONTEXT, dims=_batch_of(path, users))
    for threads in 1, 2:
        with trtsub.load(bundle, fallback="error", threads=threads) as session:
            names, tokens = [session.get_outputs()[0].name], {}

            def taken(in_one_run, session=session, names=names, tokens=tokens):
                sequences = [session.sequence() for _ in range(users)]
                prompts = (np.arange(500, 520 + 30 * n)[None] for n in range(users))
                feeds = [{"input_ids": each} for each in prompts]
                answers = session.run_batch(sequences, names, feeds, logits_to_keep=1)
                start = time.perf_counter()
                for _ in range(count):
                    feeds = [{"input_ids": logits.argmax(-1)} for (logits,) in answers]
                    if in_one_run:
                        answers = session.run_batch(sequences, names, feeds)
                    else:
                        answers = [e.run(names, f) for e, f in zip(sequences, feeds, strict=True)]
                tokens[in_one_run] = [int(logits.argmax()) for (logits,) in answers]
                return time.perf_counter() - start

            times = by_turns({each: partial(taken, each) for each in (True, False)}, 3)
            speeds = f"{users * count / times[True]:.1f}", f"{times[False] / times[True]:.2f}"
            rows.append((threads, *speeds, tokens[True] == tokens[False]))
    header = "Threads", "Tokens a second", "Over one by one (target: 2.3)", "Same tokens"
    show(f"{users} sequences of SmolLM2 on OpenVINO, on {hardware()}", header, rows)


def bytes_together(folder, users=8, length=128, prompt=512):
    path, bundle, moved = exports.smollm2(), folder / "b", {}
    for batch in 1, users:
        options = {"dims": _batch_of(path, batch), "tolerance": math.inf, "check": False}
        report, found = _step(path, bundle, "fp16", **options)
        assert report["segments"][0]["engine"]["cache"]["by_lengths"]
        moved[batch] = (found.moved - found.caches * (1 - length / CONTEXT)) / batch
    with simulated_session(Bundle(bundle), Cpu()) as session, session.sequence() as steps:
        sizes, feed = [], {"input_ids": np.arange(prompt)[None]}
        with mock.patch.object(SimulatedRunner, "collect", _noting(sizes)):
            steps.run([session.get_outputs()[0].name], feed, logits_to_keep=1)
    rows = [
        (f"MB a token, with {users} sequences of {length}", f"{moved[users] / 1e6:.1f}"),
        ("Over one sequence alone (target: 0.2)", f"{moved[users] / moved[1]:.3f}"),
        (
            f"MB that the engine gives for a prompt of {prompt} (target: 0.2)",
            f"{sum(sizes) / 1e6:.3f}",
        ),
    ]
    show(
        "SmolLM2 in fp16 on TensorRT-RTX. Bytes are estimates, and no times.", ("", "Result"), rows
    )


def _noting(sizes, collect=SimulatedRunner.collect):
    def noted(runner):
        sizes.extend(each.nbytes for each in collect(runner))
        return collect(runner)

    return noted


if __name__ == "__main__":
    sections = {"bytes": step_bytes, "exports": genai, "weights": narrow_weights, "speed": speed}
    sections |= {"together": together, "bytes-together": bytes_together}
    for each in sys.argv[1:] or sections:
        with tempfile.TemporaryDirectory() as holder:
            sections[each](Path(holder))
