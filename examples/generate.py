"""Chats with SmolLM2 for two turns, and then searches with beams. The cache stays in the engine.

    python examples/generate.py [--backend openvino] [--precision fp16]

It downloads and exports the model, which needs the `bench` extra.
"""

import argparse
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import trtsub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
QUESTIONS = "Name a large city in France.", "Which river runs through it?"
BEAMS, MOST_TOKENS = 3, 32


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def forward(self, ids, *past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(ids, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def export(path):
    torch.onnx.export(
        Decoder().eval(),
        (torch.ones(2, 3, dtype=torch.int64), *(torch.zeros(2, 3, 5, 64) for _ in CACHE)),
        path,
        input_names=["input_ids", *(f"past.{each}" for each in CACHE)],
        output_names=["logits", *(f"present.{each}" for each in CACHE)],
        dynamic_shapes=({0: "batch", 1: "new"}, ({0: "batch", 2: "past"},) * len(CACHE)),
        verbose=False,
    )


def next_logits(steps, ids):
    return steps.run(["logits"], {"input_ids": np.array(ids)}, logits_to_keep=1)[0][:, -1]


def reply(steps, prompt, end):
    """The likeliest token, again and again. The last one has not been fed to the sequence."""
    tokens = [next_logits(steps, [prompt])[0].argmax()]
    while tokens[-1] != end and len(tokens) < MOST_TOKENS:
        tokens.append(next_logits(steps, [tokens[-1:]])[0].argmax())
    return tokens


def beam_search(steps, prompt, count):
    beams, scores, ids = [[]], np.zeros(1), [prompt]
    for _ in range(count):
        logits = next_logits(steps, ids)
        totals = scores[:, None] + logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        rows, tokens = np.unravel_index(np.argsort(-totals, None)[:BEAMS], totals.shape)
        beams = [[*beams[row], token] for row, token in zip(rows, tokens, strict=True)]
        scores, ids = totals[rows, tokens], tokens[:, None]
        steps.reorder(rows)
    return beams


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="fp32")
    options = vars(parser.parse_args())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def turn(question):
        return tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")

    with tempfile.TemporaryDirectory() as folder:
        export(model := f"{folder}/smollm2.onnx")
        trtsub.compile(model, f"{folder}/b", context=2048, dims={"batch": (1, 1, BEAMS)}, **options)
        with trtsub.load(f"{folder}/b") as session, session.sequence() as chat:
            unread = []
            for question in QUESTIONS:
                # Only the new tokens are fed. The sequence has the rest in its cache.
                answer = reply(chat, unread + turn(question), tokenizer.eos_token_id)
                print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
                unread = answer[-1:] + tokenizer.encode("\n")
            with chat.fork() as search:
                print("> Describe it.")
                for beam in beam_search(search, unread + turn("Describe it."), 12):
                    print(tokenizer.decode(beam))
            print(session.stats())


if __name__ == "__main__":
    main()
