"""Programs that were written for ONNX Runtime, and know nothing of trtsub.

`applications.py NAME FILE.npz` runs one, and saves its results. With `time` after that, it then
prints the seconds of its warm work for each line that it reads. Each function loads one, and
returns its work.
"""

import sys
import timeit
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

SENTENCES = (
    "The quick brown fox jumps over the lazy dog.",
    "Each engine is checked before it serves.",
    "A request that an engine cannot take is answered all the same.",
)


def magika():
    from magika import Magika

    identify, root = Magika(), Path(__file__).parents[1]
    files = "README.md", "Makefile", "pyproject.toml", "docs/report.png", "trtsub/errors.py"

    def work():
        found = [identify.identify_path(root / each) for each in files]
        return [str(each.output.label) for each in found], [each.score for each in found]

    return work


def rapidocr():
    from rapidocr_onnxruntime import RapidOCR
    from skimage import data

    read = RapidOCR()

    def work():
        lines = [line for _ in range(2) for line in read(data.page())[0]]
        return [text for _, text, _ in lines], [score for _, _, score in lines]

    return work


def silero():
    import torch
    from scipy.signal import resample_poly
    from silero_vad import load_silero_vad

    wave = np.load(Path(sys.argv[2]).with_name("speech.npy"))
    wave, model = torch.from_numpy(resample_poly(wave, 320, 441)), load_silero_vad(onnx=True)
    return lambda: [model.audio_forward(wave.float(), 16000).numpy()]


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    model = TextEmbedding(name, specific_model_path=folder)
    return lambda: [np.array(list(model.embed(SENTENCES[:count]))) for count in (1, 2, 3)]


def _generating(name, count):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = _exported(ORTModelForCausalLM, name, use_io_binding=True)
    prompt = AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt")
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return lambda: [model.generate(**prompt, **lengths, do_sample=False).numpy()]


def optimum():
    return _generating("distilbert/distilgpt2", 32)


def smollm2():
    return _generating("HuggingFaceTB/SmolLM2-135M", 64)


def _exported(kind, name, **options):
    folder = Path(sys.argv[2]).with_name(name.partition("/")[2])
    if not folder.exists():
        kind.from_pretrained(name, export=True).save_pretrained(folder)
    return kind.from_pretrained(folder, **options)


def whisper():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from scipy.signal import resample_poly
    from transformers import AutoProcessor

    name, wave = "openai/whisper-tiny", np.load(Path(sys.argv[2]).with_name("speech.npy"))
    hear = AutoProcessor.from_pretrained(name)
    heard = hear(resample_poly(wave, 320, 441), sampling_rate=16000, return_tensors="pt")
    model = _exported(ORTModelForSpeechSeq2Seq, name)
    return lambda: [model.generate(**heard, num_beams=3, language="en", max_new_tokens=32).numpy()]


def t5():
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    name = "google-t5/t5-small"
    model, read = _exported(ORTModelForSeq2SeqLM, name), AutoTokenizer.from_pretrained(name)
    prompts = [
        read(f"translate English to German: {each}", return_tensors="pt") for each in SENTENCES
    ]
    return lambda: [
        model.generate(**each, num_beams=3, max_new_tokens=32).numpy() for each in prompts
    ]


def ddddocr():
    from ddddocr import DdddOcr
    from PIL import Image, ImageDraw

    reader, random, pictures = DdddOcr(show_ad=False), np.random.default_rng(0), []
    for _ in range(300):
        picture = Image.fromarray(random.integers(150, 256, (40, 120, 3), np.uint8))
        text = "".join(random.choice(list("abcdefhkmnprstuvwxyz2345678"), 5))
        ImageDraw.Draw(picture).text((6, 4), text, "black", font_size=28)
        pictures.append(picture)
    return lambda: [list(map(reader.classification, pictures))]


def piper():
    from piper import PiperVoice, SynthesisConfig

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", file + e) for e in ("", ".json"))
    )
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def work():
        chunks = (chunk for each in SENTENCES for chunk in voice.synthesize(each, steady))
        waves = [chunk.audio_float_array for chunk in chunks]
        if not (speech := Path(sys.argv[2]).with_name("speech.npy")).exists():
            np.save(speech, np.concatenate(waves))
        return waves

    return work


# Silero and Whisper listen to what Piper has said.
ALL = {
    each.__name__: each
    for each in (piper, silero, magika, rapidocr, fastembed, optimum, smollm2, whisper, t5, ddddocr)
}

if __name__ == "__main__":
    work = ALL[sys.argv[1]]()
    np.savez(sys.argv[2], *work())
    if sys.argv[3:]:
        timer = timeit.Timer(work)
        times, taken = timer.autorange()
        # A session takes a few seconds to find out that engines lose by a little.
        timer.timeit(int(3 * times / taken))
        for _ in sys.stdin:
            print("seconds", timer.timeit(times) / times, flush=True)
