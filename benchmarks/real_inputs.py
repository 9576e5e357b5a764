"""Real text, speech and photographs, in the form that each model takes."""

import json

import numpy as np

from benchmarks.downloads import hub

SENTENCES = [
    "The night train to Vienna leaves from platform four.",
    "Please reset my password, because I cannot log in from my new phone.",
    "Sourdough needs a long, cool rise to develop its flavour.",
    "Interest rates were left unchanged for the third month in a row.",
    "A red kite circled above the valley all afternoon.",
    "The compiler reports an error on line twelve, although the build passed yesterday.",
    "She tuned the cello, and the hall fell quiet.",
    "Heavy snow is expected in the north on Friday, and some mountain roads will close.",
    "What is the capital of Australia?",
    "The patient should take one tablet with water after each meal.",
    "Our team lost in extra time.",
    "Glaciers carve valleys into a wide U, while rivers cut a narrow V.",
]
# "Hello world, this is a test." and "The rain in Spain stays mainly in the plain."
PHONEMES = [
    "həlˈoʊ wˈɜːld, ðɪs ɪz ɐ tˈɛst.",  # noqa: RUF001
    "ðə ɹˈeɪn ɪn spˈeɪn stˈeɪz mˈeɪnli ɪnðə plˈeɪn.",  # noqa: RUF001
]
PIPER_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
MINILM = "Xenova/all-MiniLM-L6-v2"

# The photographs that come inside scikit-image's own package.
_PHOTOGRAPHS = "astronaut chelsea coffee rocket camera coins hubble_deep_field brick"
_MORE_PHOTOGRAPHS = "immunohistochemistry retina moon grass gravel clock"
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def tokens(sentence, length=None):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub(MINILM, "tokenizer.json")))
    tokenizer.enable_padding(length=length)
    encoded = tokenizer.encode(sentence)
    columns = encoded.ids, encoded.attention_mask, encoded.type_ids
    names = "input_ids", "attention_mask", "token_type_ids"
    return {name: np.array([ids], np.int64) for name, ids in zip(names, columns, strict=True)}


def piper_feed(phonemes):
    repository, file = PIPER_VOICE
    table = json.loads(hub(repository, f"{file}.json").read_bytes())["phoneme_id_map"]
    ids = [each for sign in f"^{phonemes}" for each in (*table[sign], *table["_"])] + table["$"]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        # No noise, so that runs can be compared.
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_feed(phonemes):
    table = json.loads(hub(KOKORO, "tokenizer.json").read_bytes())["model"]["vocab"]
    return {
        "input_ids": np.array([[0, *(table[sign] for sign in phonemes), 0]], np.int64),
        # The voices are separate files. Noise of their magnitude stands in for one.
        "style": np.random.default_rng(0).normal(0, 0.15, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def picture(name, height, width, rows=slice(None), columns=slice(None)):
    """One of scikit-image's pictures, as a normalized batch of one."""
    from skimage import color, data, transform

    pixels = getattr(data, name)()[rows, columns]
    pixels = transform.resize(
        pixels if pixels.ndim == 3 else color.gray2rgb(pixels), (height, width)
    )
    return _normalized(pixels)


def printed(size):
    """The sentences in dark letters of this size, on paper that is lit from one side."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (480, 320), "white")
    ImageDraw.Draw(image).multiline_text((8, 8), "\n".join(SENTENCES), "#333", font_size=size)
    return _normalized(np.asarray(image) / 255 * np.linspace(0.5, 0.95, 480)[:, None])


def _normalized(pixels):
    return ((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None].astype(np.float32, order="C")


def photographs(size, unseen=False):
    """Sixteen views to calibrate on, or photographs that are not among those."""
    if unseen:
        return [picture(name, size, size) for name in _MORE_PHOTOGRAPHS.split()]
    views = slice(None), slice(40, 280)
    return [picture(name, size, size, v, v) for name in _PHOTOGRAPHS.split() for v in views]


def text_lines(width):
    return [picture("page", 48, width, slice(top, top + 22)) for top in (10, 46, 64, 82)]
