"""A service keeps its providers, and the options of its TensorRT provider reach the engines."""

from pathlib import Path

import onnxruntime
import pytest

import trtsub
from tests.dropin.test_session import OPTIONS, PROTO, ask
from trtsub.dropin.providers import Providers
from trtsub.dropin.settings import Settings, unusable_options

TRT, RTX = "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def options_of(provider, **given):
    return Providers.read([provider], [given]).as_options({"x", "a:0"})


def test_onnx_runtime_gets_the_other_providers_with_their_options(monkeypatch):
    seen, opening = [], onnxruntime.InferenceSession.__init__

    def spy(self, path, options, providers, _):
        seen.append(providers)
        opening(self, path, options, [CPU])

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", spy)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TRT, CUDA, CPU])
    for providers in [TRT, (CUDA, {"gpu_mem_limit": 9}), CPU], [(RTX, {"device_id": 1}), CPU]:
        trtsub.InferenceSession(PROTO.SerializeToString(), providers=providers, **OPTIONS).close()
    assert seen == [
        [(CUDA, {"gpu_mem_limit": "9"}), (CPU, {})],
        [(CUDA, {"device_id": "1"}), (CPU, {})],
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"trt_fp16_enable": True, "trt_bf16_enable": "0"}, {"precision": "fp16"}),
        ({"trt_bf16_enable": 1}, {"precision": "bf16"}),
        ({"trt_int8_enable": "true", "trt_fp16_enable": 1}, {"precision": "int8+fp16"}),
        ({"device_id": 1, "trt_max_workspace_size": 2**31}, {"device": 1, "workspace": 2**31}),
        ({"nv_max_workspace_size": 0, "nv_runtime_cache_path": Path("c")}, {"cache_dir": "c"}),
        ({"trt_builder_optimization_level": 0}, {"optimization_level": 0}),
        ({"trt_engine_cache_enable": True, "trt_engine_cache_path": "c"}, {"cache_dir": "c"}),
    ],
)
def test_options(given, expected):
    assert options_of(TRT, **given) == expected


def test_an_input_that_is_named_twice_gives_two_profiles():
    text = "x:1x4, a:0:1, inner:7, x:8x4,a:0:8"
    found = options_of(RTX, **{f"nv_profile_{each}_shapes": text for each in ("min", "opt", "max")})
    assert found["profiles"]["1"] == {"shapes": {"x": ((8, 4),) * 3, "a:0": ((8,),) * 3}}
    with pytest.raises(trtsub.OptionError, match="equally often"):
        options_of(TRT, trt_profile_min_shapes="x:1x4")


def test_other_options_get_one_warning():
    with pytest.warns(UserWarning, match="ignores.*: trt_dla_enable, trt_dla_core") as seen:
        options_of(TRT, trt_dla_enable=True, trt_dla_core=1, trt_fp16_enable=True)
    assert len(seen) == 1


def test_trtsubs_own_options_win():
    theirs = {"precision": "fp16", "shapes": {"x": (1, 4)}, "workspace": 1}
    found = Settings.read({"precision": "bf16", "dims": {"N": 2}}, theirs).of_compile
    assert found == {"precision": "bf16", "dims": {"N": 2}, "workspace": 1, "backend": "auto"}


def test_profile_shapes_are_the_ranges_and_the_callers_session_answers_outside_them():
    rows = {"min": 1, "opt": 8, "max": 64}
    given = [(TRT, {f"trt_profile_{point}_shapes": f"x:{n}x4" for point, n in rows.items()})]
    with trtsub.InferenceSession(PROTO.SerializeToString(), wait=True, **OPTIONS) as session:
        session.set_providers(given)
        for each in 1, 64, 65:
            ask(session, each)
        stats = session.stats()["engine_0"]
        assert (stats["engine_runs"], stats["fallbacks"]) == (2, {"out_of_range": 1})
        # The bundle has opened no session of its own on the CPU.
        (step,) = (
            session._trtsub.engines.serving.session.core.dispatcher.assembly.engine_instructions
        )
        assert step.cpu._session is None


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_what_onnx_runtime_puts_up_with_opens_a_session():
    data = PROTO.SerializeToString()
    ask(trtsub.InferenceSession(data, None, [CUDA, CPU], [{}], **OPTIONS), 2)
    with pytest.warns(UserWarning, match="ignores the providers' options: device"):
        ask(trtsub.InferenceSession(data, None, [(CUDA, {"device_id": -1})], **OPTIONS), 2)
    assert unusable_options({"device": "cpu", "threads": 1, "slip": 1}, {}) == ["device", "slip"]


def test_a_session_that_leaves_the_gpu_frees_its_engines(bundle):
    trtsub.compile(PROTO, bundle, shapes={"x": (2, 4)}, **OPTIONS)
    session = trtsub.InferenceSession(bundle, providers=[TRT, CPU])
    assert len(session.get_providers()) > 1
    session.set_providers([CPU])
    assert session.get_providers() == [CPU]
