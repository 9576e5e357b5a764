"""Real programs that were written for ONNX Runtime, with trtsub's sessions in its place."""

import contextlib
from unittest import mock

import numpy as np

import trtsub
from benchmarks import real_inputs as real
from benchmarks.downloads import hub
from benchmarks.zoo import MODELS
from trtsub.checks.error import error_between


@contextlib.contextmanager
def replacing(target, folder, backend):
    """Makes a client's InferenceSession load a bundle. Yields the sessions that it made."""
    sessions = []

    def load(path, **_):
        names = (
            n
            for n in ("ocr-det", "ocr-rec", "ocr-cls", "piper")
            if str(path).endswith(MODELS[n].path().name)
        )
        model, bundle = MODELS[next(names)], folder / f"client{len(sessions)}"
        trtsub.compile(path, bundle, backend=backend, **model.options())
        sessions.append(trtsub.load(bundle, fallback="silent"))
        return sessions[-1]

    as_module = mock.Mock(InferenceSession=load)
    with mock.patch(target, load if target.endswith("Session") else as_module):
        yield sessions


def engine_runs(sessions):
    return sum(each["engine_runs"] for session in sessions for each in session.stats().values())


def rapidocr(folder, backend):
    from rapidocr_onnxruntime import RapidOCR
    from skimage import data

    def read():
        return [text for _, text, _ in RapidOCR()(data.page())[0]]

    expected = read()
    with replacing(
        "rapidocr_onnxruntime.utils.infer_engine.InferenceSession", folder, backend
    ) as made:
        found = read()
        same = "the same" if found == expected else f"DIFFERENT: {found}"
    return f"{len(expected)} lines, {same}; {engine_runs(made)} engine runs"


def piper(folder, backend):
    from piper import PiperVoice, SynthesisConfig

    def speak():
        repository, file = real.PIPER_VOICE
        voice = PiperVoice.load(hub(repository, file), hub(repository, f"{file}.json"))
        chunks = voice.synthesize(
            real.SENTENCES[0], SynthesisConfig(noise_scale=0, noise_w_scale=0)
        )
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    expected = speak()
    with replacing("piper.voice.onnxruntime", folder, backend) as made:
        error = error_between(speak(), expected)[0]
    return f"error {error:.0e}; {engine_runs(made)} engine runs"
