"""Whether a default fp16 compile gives the original's tokens, text and objects, in simulation."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import real_inputs as real
from benchmarks.kernels import compiled
from benchmarks.measure import show
from benchmarks.zoo import MODELS, speech
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import simulated_session


def tokens(sessions):
    """PyTorch's own decoder transcribes what each encoder gives."""
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration
    from transformers.modeling_outputs import BaseModelOutput

    extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    decoder = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    waves = [speech(each) for each in real.PHONEMES]
    for wave in (*waves, np.concatenate(waves * 3), waves[0] / 20):
        feed = dict(extract(wave, sampling_rate=16000, return_tensors="np"))
        encoded = (BaseModelOutput(torch.from_numpy(e.run(None, feed)[0])) for e in sessions)
        yield [decoder.generate(encoder_outputs=e, language="en")[0].tolist() for e in encoded]


def characters(sessions):
    for feed in MODELS["ocr-rec"].feeds():
        best = (each.run(None, feed)[0][0].argmax(-1) for each in sessions)
        # CTC drops repeats, and then blanks.
        yield [each[(np.diff(each, prepend=0) != 0) & (each != 0)].tolist() for each in best]


def objects(sessions):
    """Each confident query with its class. A box may move by a pixel."""
    for feed in MODELS["detr"].feeds():
        found, boxes = [], []
        for session in sessions:
            logits, corners = (each[0] for each in session.run(None, feed))
            scores = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))[:, :-1]
            found.append([tuple(each) for each in np.argwhere(scores > 0.7).tolist()])
            boxes.append(corners * 640)
        is_near = np.abs(boxes[0] - boxes[1]).max(1) <= 1
        yield [each for each in found[0] if is_near[each[0]]], found[1]


def main():
    rows = []
    for name, task in ("whisper-encoder", tokens), ("ocr-rec", characters), ("detr", objects):
        with tempfile.TemporaryDirectory() as folder:
            compiled(name, Path(folder))
            with simulated_session(Bundle(Path(folder, "bundle")), Cpu()) as ours:
                pairs = list(task((ours, onnxruntime.InferenceSession(MODELS[name].path()))))
        count, same = sum(len(theirs) for _, theirs in pairs), sum(a == b for a, b in pairs)
        rows.append((name, f"{count} {task.__name__}", len(pairs), same))
    show("In fp16, against the original", ("Model", "Results", "Requests", "The same"), rows)
    return any(requests != same for *_, requests, same in rows)


if __name__ == "__main__":
    sys.exit(main())
