"""What TensorRT may get wrong in a decoder is tried, and attention by lengths retreats to a mask."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.decoders.models import PlainLoop, decoder, tokens
from tests.decoders.test_sequences import on_the_gpu, take
from tests.support import assert_same, reference, runs, segments
from trtsub.backends.protocol import Outcome
from trtsub.backends.worker import Worker

OPTIONS = {"context": 40, "precision": "fp16"}


def cache_of(report):
    (segment,) = segments(report)
    return segment["engine"]["cache"]


def takes_lengths(model):
    return any(each.overload == "lengths" for each in model.graph.node)


def generates(bundle):
    plain = PlainLoop(decoder())
    with trtsub.load(bundle, fallback="error") as session, session.sequence() as steps:
        for count in 5, 1, 3:
            take(steps, plain, tokens(1, count), within=3e-2)
    return runs(session) == {"engine_0": (3, 0)}


@pytest.fixture
def refuse_lengths(monkeypatch):
    real = Worker.attempt

    def attempt(self, job):
        is_refused = job.plan and takes_lengths(onnx.ModelProto.FromString(job.model))
        return Outcome("its kernel takes no lengths") if is_refused else real(self, job)

    return lambda: monkeypatch.setattr(Worker, "attempt", attempt)


def test_lengths_that_do_not_build_retreat_to_a_mask(refuse_lengths, bundle, gpu):
    refuse_lengths()
    report = trtsub.compile(decoder(), bundle, **OPTIONS)
    assert not cache_of(report)["by_lengths"] and "takes no lengths" in str(report)
    gpu.know(bundle)
    assert generates(bundle)


def test_so_they_do_in_a_rebuild(refuse_lengths, bundle, gpu):
    assert cache_of(trtsub.compile(decoder(), bundle, **OPTIONS))["by_lengths"]
    refuse_lengths()
    report = trtsub.rebuild(bundle)
    assert not cache_of(report)["by_lengths"] and "takes no lengths" in str(report)
    assert report.to_dict()["segments"][0]["kernels"]["fused_attention"] == 2
    gpu.know(bundle)
    assert generates(bundle) and trtsub.verify(bundle).ok


def test_lengths_that_are_wrong_for_a_long_prompt_retreat_to_a_mask(machine, bundle):
    gpu = machine(wrong_lengths_from=33)
    assert not cache_of(trtsub.compile(decoder(), bundle, **OPTIONS))["by_lengths"]
    gpu.inject(wrong_lengths_from=99)
    assert cache_of(trtsub.compile(decoder(), bundle, cache_dir=False, **OPTIONS))["by_lengths"]
    gpu.inject(wrong_lengths_from=33)
    assert not cache_of(trtsub.rebuild(bundle))["by_lengths"]
    assert generates(bundle)


def test_standard_tensorrt_gets_a_mask(machine, bundle):
    machine(standard=True)
    assert not cache_of(trtsub.compile(decoder(), bundle, backend="tensorrt", **OPTIONS))[
        "by_lengths"
    ]
    assert cache_of(trtsub.compile(decoder(), bundle, backend="tensorrt-rtx", **OPTIONS))[
        "by_lengths"
    ]
    assert trtsub.rebuild(bundle).to_dict()["backend"] == "tensorrt"
    assert not takes_lengths(onnx.load(bundle / "engine_0.onnx")) and generates(bundle)


def test_the_check_has_a_padded_batch(machine, bundle):
    machine(ignores_padding=True)
    report = trtsub.compile(decoder(mask="padded"), bundle, dims={"batch": (1, 1, 2)}, **OPTIONS)
    assert "The rewrite cached_attention is undone" in str(report)


def test_without_tensorrts_own_op_fp32_keeps_the_cache_in_place(monkeypatch, bundle):
    real = Worker.supports
    monkeypatch.setattr(
        Worker, "supports", lambda self, op: op != "TRT_Attention" and real(self, op)
    )
    assert cache_of(trtsub.compile(decoder(), bundle, context=40))
    nodes = [e for e in onnx.load(bundle / "engine_0.onnx").graph.node if e.op_type == "Attention"]
    assert nodes and all("TRT_decomposable" in [a.name for a in e.attribute] for e in nodes)


@on_the_gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_caches_that_come_and_go_on_the_gpu_stay_there(decoders, precision, monkeypatch):
    proto, gpu = decoder(), decoders.gpu
    plain, names = PlainLoop(proto, 2), [each.name for each in proto.graph.output[1:]]
    with decoders.load(proto, batch=2, precision=precision) as session:
        caches, moved, copy = dict(plain.cache), [], gpu.copy
        for count in 5, 1, 3:
            feed = plain.feed(tokens(2, count))
            logits, *presents = session.run(None, feed | caches, device_outputs=names)
            assert_same([logits], [plain.run(feed)], 3e-2)
            caches = dict(zip(caches, presents, strict=True))
        for each, wanted in zip(presents, plain.cache.values(), strict=True):
            found = gpu.bytes_at(each.__cuda_array_interface__["data"][0], wanted.nbytes)
            assert_same([found.view(np.float32).reshape(wanted.shape)], [wanted], 3e-2)
        del each
        monkeypatch.setattr(gpu, "copy", lambda *given: (moved.append(given), copy(*given)))
        session.run(None, plain.feed(tokens(2, 1)) | caches, device_outputs=True)
        assert [size for _, _, size, _, to_device, _ in moved if not to_device] in ([], [4], [4, 4])
        del caches, presents
    assert runs(session) == {"engine_0": (4, 0)}


@on_the_gpu
def test_they_go_through_the_host_if_the_copy_kernel_does_not_load(decoders):
    proto = decoder()
    plain = PlainLoop(proto)
    with decoders.load(proto) as session:
        decoders.gpu.failures["load_module"] = 1
        first = session.run(None, plain.feed(tokens(1, 4)) | plain.cache, device_outputs=True)
        plain.run(plain.feed(tokens(1, 4)))
        feed = plain.feed(tokens(1, 1))
        got = session.run(None, feed | dict(zip(plain.cache, first[1:], strict=True)))
        assert_same(got, reference(proto, feed | plain.cache))
        del first
    assert decoders.gpu.calls["launch_kernel"] == 0
