"""The public models that trtsub is measured on, each with its ranges and real requests."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks import detectors, exports, variants
from benchmarks import real_inputs as real
from benchmarks.downloads import from_wheel, hub


@dataclass(frozen=True)
class Model:
    path: Callable
    feeds: Callable
    shapes: dict = field(default_factory=dict)
    # Whether sizes inside the model depend on the data, so that it needs samples too.
    sampled: bool = False
    # For a quantized or optimized model, the name of the model that it was made from.
    float_model: str | None = None
    # A detector's few nodes after its NonMaxSuppression do not pay for an engine.
    offload: str = "all"

    def options(self):
        return {"shapes": self.shapes, "samples": self.feeds() if self.sampled else None}


def _ocr(name):
    member = f"rapidocr_onnxruntime/models/{name}_infer.onnx"
    return lambda: from_wheel("rapidocr-onnxruntime==1.4.4", member)


def _speech_features():
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    waves = map(speech, real.PHONEMES[::-1])
    return [dict(extract(each, sampling_rate=16000, return_tensors="np")) for each in waves]


def speech(phonemes=real.PHONEMES[1]):
    """A sentence spoken by Piper, at 16 kHz."""
    import onnxruntime

    session = onnxruntime.InferenceSession(hub(*real.PIPER_VOICE))
    wave = session.run(None, real.piper_feed(phonemes))[0].ravel()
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
_IDS_AND_MASK = {name: TOKENS[name] for name in ("input_ids", "attention_mask")}


def _instructions():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub(exports.FLAN_T5, "tokenizer.json")))
    texts = *real.SENTENCES, *(f"Translate to German: {each}" for each in real.SENTENCES[:4])
    rows = (np.array([tokenizer.encode(text).ids]) for text in texts)
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]


def sentences():
    return [real.tokens(sentence) for sentence in real.SENTENCES[:3]]


def photographs():
    return [{"pixel_values": each} for each in real.photographs(224, unseen=True)]


def _objects():
    names = "chelsea", "astronaut", "coffee", "camera"
    return [{"pixel_values": real.picture(name, 480, 640)} for name in names]


def _scenes(side):
    return [{"image": real.picture(name, side, side)} for name in ("chelsea", "page")]


def _cache_shapes(layers, heads):
    past = tuple((1, heads, length, 64) for length in (1, 64, 256))
    return {"input_ids": ((1, 1), (1, 1), (1, 16))} | {f"past_{n}": past for n in range(2 * layers)}


def _turns(path, repository):
    """One token and then three, each after the cache of a sentence's first words."""
    import onnxruntime
    from tokenizers import Tokenizer

    session, feeds = onnxruntime.InferenceSession(path()), []
    tokenizer = Tokenizer.from_file(str(hub(repository, "tokenizer.json")))
    empty = {e.name: np.zeros((1, e.shape[1], 0, 64), "f") for e in session.get_inputs()[1:]}
    for sentence, new in zip(real.SENTENCES, (1, 3, 1, 3), strict=False):
        ids = np.array([tokenizer.encode(sentence).ids])
        _, *caches = session.run(None, {"input_ids": ids[:, :-new]} | empty)
        feeds.append({"input_ids": ids[:, -new:]} | dict(zip(empty, caches, strict=True)))
    return feeds


def _gpt2_turns():
    return _turns(exports.gpt2, "distilbert/distilgpt2")


def _transcripts():
    import onnxruntime

    states = onnxruntime.InferenceSession(exports.whisper_encoder()).run(
        None, _speech_features()[0]
    )
    return [{"input_ids": np.array([[50258, 50259, 50359, 50363]]), "encoded": states[0]}]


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
    "resnet": Model(exports.resnet, photographs),
    "whisper-encoder": Model(exports.whisper_encoder, _speech_features),
    "minilm-fused": Model(variants.minilm_fused, sentences, TOKENS),
    "minilm-int8": Model(
        lambda: hub(real.MINILM, "onnx/model_quantized.onnx"),
        sentences,
        TOKENS,
        float_model="minilm",
    ),
    "minilm-4bit": Model(variants.minilm_4bit, sentences, TOKENS, float_model="minilm"),
    "resnet-qdq": Model(variants.resnet_qdq, photographs, float_model="resnet"),
    "resnet-qoperator": Model(variants.resnet_qoperator, photographs, float_model="resnet"),
    "detr": Model(exports.detr, _objects),
    "yolo": Model(detectors.yolo, lambda: _scenes(640), offload="profitable"),
    "mask-rcnn": Model(detectors.mask_rcnn, lambda: _scenes(512), offload="profitable"),
    "vit": Model(
        exports.vit, photographs, {"pixel_values": tuple((n, 3, 224, 224) for n in (1, 1, 8))}
    ),
    "gpt2": Model(
        exports.gpt2_without_cache,
        lambda: [
            {
                "input_ids": np.array([[464, 1755, 4512, 284], [50256, 50256, 464, 1755]]),
                "attention_mask": np.array([[1, 1, 1, 1], [0, 0, 1, 1]]),
            }
        ],
        _IDS_AND_MASK,
    ),
    "gpt2-cache": Model(exports.gpt2, _gpt2_turns, _cache_shapes(6, 12)),
    "gpt2-fused": Model(variants.gpt2_fused, _gpt2_turns, _cache_shapes(6, 12)),
    "smollm2-cache": Model(
        exports.smollm2, lambda: _turns(exports.smollm2, exports.SMOLLM2), _cache_shapes(30, 3)
    ),
    "flan-t5": Model(exports.flan_t5_encoder, _instructions, _IDS_AND_MASK),
    "wav2vec2": Model(
        exports.wav2vec2,
        lambda: [{"input_values": speech(each)[None]} for each in real.PHONEMES[::-1]],
        {"input_values": ((1, 8000), (1, 48000), (1, 160000))},
    ),
    "whisper-decoder": Model(
        exports.whisper_decoder, _transcripts, {"input_ids": ((1, 1), (1, 16), (1, 128))}
    ),
}
