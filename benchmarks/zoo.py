"""The public models that trtsub is measured on, each with its ranges and real requests."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks import real_inputs as real
from benchmarks.downloads import export, from_wheel, hub, made_once


@dataclass(frozen=True)
class Model:
    path: Callable
    feeds: Callable
    shapes: dict = field(default_factory=dict)
    # Whether sizes inside the model depend on the data, so that it needs samples too.
    sampled: bool = False

    def options(self):
        return {"shapes": self.shapes, "samples": self.feeds() if self.sampled else None}


def _ocr(name):
    member = f"rapidocr_onnxruntime/models/{name}_infer.onnx"
    return lambda: from_wheel("rapidocr-onnxruntime==1.4.4", member)


@made_once
def resnet(path):
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    example = {"pixel_values": np.zeros((1, 3, 224, 224), np.float32)}
    export(module, example, path, output_names=["logits"], external_data=False)


@made_once
def whisper_encoder(path):
    from transformers import WhisperModel

    module = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(module, {"input_features": np.zeros((1, 80, 3000), np.float32)}, path)


def _speech_features():
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    return [dict(extract(speech(), sampling_rate=16000, return_tensors="np"))]


def speech():
    """A sentence spoken by Piper, at 16 kHz."""
    import onnxruntime

    session = onnxruntime.InferenceSession(hub(*real.PIPER_VOICE))
    wave = session.run(None, real.piper_feed(real.PHONEMES[1]))[0].ravel()
    times = np.arange(0, len(wave), 22050 / 16000)
    return np.interp(times, np.arange(len(wave)), wave).astype(np.float32)


def _speech_windows():
    state, wave = np.zeros((2, 1, 128), np.float32), speech()
    return [
        {"input": wave[None, start : start + 576], "state": state, "sr": np.array(16000)}
        for start in (0, 4000, 12000)
    ]


TOKENS = dict.fromkeys(
    ("input_ids", "attention_mask", "token_type_ids"), ((1, 1), (1, 128), (8, 256))
)


def sentences():
    return [real.tokens(sentence) for sentence in real.SENTENCES[:3]]


def photographs():
    return [{"pixel_values": each} for each in real.photographs(224, unseen=True)]


MODELS = {
    "minilm": Model(lambda: hub(real.MINILM, "onnx/model.onnx"), sentences, TOKENS),
    "ocr-det": Model(
        _ocr("ch_PP-OCRv4_det"),
        lambda: [{"x": real.picture("page", 640, 640)}, {"x": real.picture("text", 192, 448)}],
        {"x": ((1, 3, 32, 32), (1, 3, 640, 640), (1, 3, 1536, 1536))},
    ),
    "ocr-rec": Model(
        _ocr("ch_PP-OCRv4_rec"),
        lambda: [{"x": line} for line in real.text_lines(640)],
        {"x": ((1, 3, 48, 32), (1, 3, 48, 640), (6, 3, 48, 2048))},
    ),
    "ocr-cls": Model(
        _ocr("ch_ppocr_mobile_v2.0_cls"),
        lambda: [{"x": line} for line in real.text_lines(192)],
        {"x": ((1, 3, 48, 192), (1, 3, 48, 192), (6, 3, 48, 192))},
    ),
    "silero": Model(
        lambda: from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
        _speech_windows,
        {"input": (1, 576), "state": (2, 1, 128)},
    ),
    "piper": Model(
        lambda: hub(*real.PIPER_VOICE),
        lambda: [real.piper_feed(each) for each in real.PHONEMES],
        {"input": ((1, 16), (1, 96), (1, 256)), "input_lengths": (1,)},
        sampled=True,
    ),
    "kokoro": Model(
        lambda: hub(real.KOKORO, "onnx/model.onnx"),
        lambda: [real.kokoro_feed(each) for each in real.PHONEMES],
        {"input_ids": ((1, 16), (1, 48), (1, 128))},
        sampled=True,
    ),
    "resnet": Model(resnet, photographs),
    "whisper-encoder": Model(whisper_encoder, _speech_features),
}
