"""Generates text with SmolLM2, whose cache never leaves the engine's device.

    python examples/generate.py "Once upon a time" [--backend openvino]

It downloads the model, and then repeats the generation in ONNX Runtime's plain loop to compare.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trtsub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
PROFILES = {
    "decode": {"dims": {"sequence_length": 1, "past_sequence_length": (1, 128, 1024)}},
    "prefill": {"dims": {"sequence_length": (1, 32, 512), "past_sequence_length": 0}},
}
DIMS = {"batch_size": 1, "total_sequence_length": "past_sequence_length + sequence_length"}


def generate(step, prompt, empty_cache):
    """`step` takes a feed, and gives the logits. Only the first feed has a cache."""
    tokens, new, cache = list(prompt), prompt, empty_cache
    for _ in range(NEW_TOKENS):
        feed = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens) - len(new), len(tokens))[None],
        }
        new, cache = [int(step(feed | cache)[0, -1].argmax())], {}
        tokens += new
    return tokens[len(prompt) :]


def with_trtsub(session, *start):
    with session.sequence({"present.*": "past_key_values.*"}) as steps:
        return generate(lambda feed: steps.run(["logits"], feed)[0], *start)


def with_onnx_runtime(session, *start):
    names = [each.name.replace("present", "past_key_values") for each in session.get_outputs()[1:]]
    cache = {}

    def step(feed):
        logits, *presents = session.run(None, cache | feed)
        cache.update(zip(names, presents, strict=True))
        return logits

    return generate(step, *start)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt", nargs="?", default="Once upon a time")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    path = hf_hub_download(MODEL, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    with tempfile.TemporaryDirectory() as folder:
        bundle = f"{folder}/smollm2.trtsub"
        trtsub.compile(path, bundle, backend=arguments.backend, dims=DIMS, profiles=PROFILES)
        ours, theirs = trtsub.load(bundle), onnxruntime.InferenceSession(path)
    empty = np.zeros((1, 3, 0, 64), np.float32)
    cache = {each.name: empty for each in ours.get_inputs() if each.name.startswith("past")}
    start = tokenizer.encode(arguments.prompt).ids, cache
    tokens, seconds = {}, {with_trtsub: [], with_onnx_runtime: []}
    for _ in range(5):
        for loop, session in (with_trtsub, ours), (with_onnx_runtime, theirs):
            started = time.perf_counter()
            tokens[loop] = loop(session, *start)
            seconds[loop].append(time.perf_counter() - started)
    print(arguments.prompt + tokenizer.decode(tokens[with_trtsub]), end="\n\n")
    mine, plain = map(statistics.median, seconds.values())
    print("The same tokens as ONNX Runtime's:", tokens[with_trtsub] == tokens[with_onnx_runtime])
    print(f"{NEW_TOKENS / mine:.1f} tokens a second, {plain / mine:.2f} times its speed")
    print(ours.stats())


if __name__ == "__main__":
    main()
