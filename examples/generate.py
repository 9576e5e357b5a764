"""Generates text with SmolLM2, whose cache never leaves the engine's device.

    python examples/generate.py "Once upon a time" [--backend openvino]

It downloads and exports the model, which needs the `bench` extra. It also runs ONNX Runtime's plain
loop, to compare.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import trtsub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
CACHE = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
EMPTY = {f"past.{each}": np.zeros((1, 3, 0, 64), np.float32) for each in CACHE}
PROFILES = {
    # Were this sequence pinned to 1, TensorRT-RTX would store the weights a second time.
    "decode": {"dims": {"sequence": (1, 1, 2), "past": (1, 128, 1024)}},
    "prefill": {"dims": {"sequence": (1, 32, 512), "past": 0}},
}


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def forward(self, ids, *past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def export(path):
    torch.onnx.export(
        Decoder().eval(),
        (torch.ones(1, 3, dtype=torch.int64), *(torch.zeros(1, 3, 5, 64) for _ in CACHE)),
        path,
        input_names=["input_ids", *EMPTY],
        output_names=["logits", *(f"present.{each}" for each in CACHE)],
        dynamic_shapes=({1: "sequence"}, ({2: "past"},) * len(CACHE)),
        verbose=False,
    )


def generate(step, prompt):
    """`step` takes a feed, and gives the logits. Only the first feed has a cache."""
    tokens, feed = [], {"input_ids": np.array([prompt])} | EMPTY
    for _ in range(NEW_TOKENS):
        tokens.append(int(step(feed)[0, -1].argmax()))
        feed = {"input_ids": np.array([tokens[-1:]])}
    return tokens


def with_trtsub(session, prompt):
    with session.sequence({"present.*": "past.*"}) as steps:
        return generate(lambda feed: steps.run(["logits"], feed)[0], prompt)


def with_onnx_runtime(session, prompt):
    cache = {}

    def step(feed):
        logits, *presents = session.run(None, cache | feed)
        cache.update(zip(EMPTY, presents, strict=True))
        return logits

    return generate(step, prompt)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt", nargs="?", default="The history of the bicycle begins")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        export(model := f"{folder}/smollm2.onnx")
        trtsub.compile(model, f"{folder}/bundle", backend=arguments.backend, profiles=PROFILES)
        ours, theirs = trtsub.load(f"{folder}/bundle"), onnxruntime.InferenceSession(model)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokens, seconds = {}, {with_trtsub: [], with_onnx_runtime: []}
        for _ in range(5):
            for loop, session in (with_trtsub, ours), (with_onnx_runtime, theirs):
                started = time.perf_counter()
                tokens[loop] = loop(session, tokenizer.encode(arguments.prompt))
                seconds[loop].append(time.perf_counter() - started)
    print(arguments.prompt + tokenizer.decode(tokens[with_trtsub]), end="\n\n")
    mine, plain = map(statistics.median, seconds.values())
    print("The same tokens as ONNX Runtime's:", tokens[with_trtsub] == tokens[with_onnx_runtime])
    print(f"{NEW_TOKENS / mine:.1f} tokens a second, {plain / mine:.2f} times its speed")
    print(ours.stats())


if __name__ == "__main__":
    main()
