"""What `context` makes of a decoder, and what the report says of it."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnxruntime.transformers.float16 import convert_float_to_float16

import trtsub
from tests.decoders.models import POSITIONS, PlainLoop, decoder, group_query, hybrid, merged, tokens
from tests.network import parsed_session
from tests.support import assert_same, cpu_reasons, model, runs, segments
from trtsub.backends.openvino.library import load_openvino
from trtsub.cli import main

RTX = {"backend": "tensorrt-rtx", "target": "8.9"}


def test_one_flag_gives_the_profiles_and_attention_that_repeats_no_head(bundle):
    report = trtsub.compile(decoder(depth=64), bundle, precision="fp16", context=64, **RTX)
    profiles, (engine,) = report.to_dict()["profiles"], segments(report)
    shapes = {each["name"]: each["points"] for each in profiles["decode"]}
    assert list(profiles) == ["decode", "prompt", "turn"]
    assert (shapes["input_ids"][1], shapes["past.0.key"][1]) == ([1, 1], [1, 2, 63, 64])
    names = [each["name"] for each in engine["kernels_by_profile"]["decode"]["list"]]
    assert sum(name.startswith("_gemv_mha") for name in names) == 2
    inputs = onnx.load(bundle / "engine_0.onnx", load_external_data=False).graph.input
    types = {each.type.tensor_type.elem_type for each in inputs if each.name.startswith("past")}
    assert types == {onnx.TensorProto.FLOAT16}
    assert "second copy of weights" in str(report)
    result = trtsub.verify(bundle)
    assert (result.ok, result.fallbacks) == (True, {})
    assert segments(trtsub.rebuild(bundle, target="8.6"))[0]["engine"]["cache"]["room"] == 64


@pytest.mark.parametrize("mask", ["causal", "alibi"])
def test_the_parsed_network_extends_the_cache_and_attends_to_no_more(mask, bundle):
    proto = decoder(mask)
    trtsub.compile(proto, bundle, context=40, **RTX)
    plain = PlainLoop(proto)
    with parsed_session(bundle) as session, session.sequence() as steps:
        for count in 6, 1, 3:
            feed = plain.feed(tokens(1, count))
            assert_same(steps.run(["logits"], feed), [plain.run(feed)])
    assert runs(session) == {"engine_0": (3, 0)}


def test_without_a_context_the_flag_is_suggested(tmp_path):
    onnx.save(decoder(), tmp_path / "m.onnx")
    with pytest.raises(trtsub.OptionError, match="--context 512"):
        trtsub.explain(decoder(), **RTX)
    report = trtsub.explain(decoder(), dims={"batch": 1, "new": 1, "past": (0, 9)}, **RTX)
    assert "--context" in str(report)
    told = CliRunner().invoke(main, ["explain", str(tmp_path / "m.onnx"), "--context", "40"])
    assert "keeps the 4 caches in place" in told.output


@pytest.mark.parametrize(
    ("proto", "options", "message"),
    [
        (model("(float[2] x) => (float[2] y) { y = Relu(x) }"), {}, "this model has none"),
        (decoder(), {"context": POSITIONS + 1}, f"With a context of {POSITIONS + 1}"),
        (decoder(), {"context": 1}, "context"),
        (decoder(), {"dims": {"past": (0, 9)}}, "context decides the range of 'past'"),
        (decoder(), {"shapes": {"input_ids": (1, 1)}}, "leave it out of shapes"),
        (decoder(), {"profiles": {"one": {"dims": {"new": 1}}}}, "give it or profiles"),
        (hybrid("window"), {}, "no cache that only grows"),
    ],
    ids=["no cache", "too long", "too short", "dims", "shapes", "profiles", "varying state"],
)
def test_a_context_that_cannot_apply_is_refused(proto, options, message):
    with pytest.raises(trtsub.OptionError, match=message):
        trtsub.explain(proto, **{"context": 40} | RTX | options)


def test_a_decoder_that_is_cut_still_takes_the_whole_interface(bundle):
    proto = decoder()
    options = {"backend": "openvino", "cpu_nodes": "o0", "dims": {"batch": (1, 2)}}
    report = trtsub.compile(proto, bundle, context=40, offload="all", **options)
    assert "Each step copies the whole cache" in str(report)
    assert list(cpu_reasons(report)) == ["o0"]
    plain = PlainLoop(proto, 2)
    with trtsub.load(bundle, fallback="error") as session, session.sequence() as steps:
        steps.run(None, {"input_ids": tokens(1, 8)})
        steps.reorder([0, 0])
        steps.rewind(3)
        plain.run({"input_ids": tokens(1, 8)[[0, 0], :5]})
        feed = {"input_ids": tokens(2, 4)}
        assert_same(steps.fork().run(["logits"], feed), [plain.run(feed)])


def test_gates_go_by_the_branch_that_is_offloaded_least():
    dims = {"batch": 1, "new": 1, "past": (0, 9), "source": 400}
    report = trtsub.explain(merged(), dims=dims, cpu_nodes="choice", offload="all", **RTX)
    branches = segments(report)[0]["bodies"]
    later = [node["name"] for each in branches["then_branch"] for node in each["nodes"]]
    with pytest.raises(trtsub.CompileError, match="engines hold 0%"):
        trtsub.explain(merged(), dims=dims, cpu_nodes=later, offload="all", min_offload=0.5, **RTX)


def test_openvino_reads_fp16_weights_without_widening_them_first(bundle):
    options = {"backend": "openvino", "precision": "fp16", "require_full": True}
    trtsub.compile(decoder(depth=16), bundle, context=32, **options)
    result = trtsub.verify(bundle)
    assert (result.ok, result.fallbacks) == (True, {})
    # Only oneDNN's log tells which type its kernels read, and it is set up as a process starts.
    script = (
        "import sys, trtsub\n"
        "with trtsub.load(sys.argv[1], fallback='error') as session, session.sequence() as steps:\n"
        "    steps.run(['logits'], {'input_ids': [[1]]})"
    )
    log = subprocess.run(
        [sys.executable, "-c", script, bundle],
        env=os.environ | {"ONEDNN_VERBOSE": "profile_create", "ONEDNN_MAX_CPU_ISA": "AVX2"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    types = set(re.findall(r"primitive,create:\w+,cpu,inner_product.*? wei:(\w+)", log))
    emulated = "FP16" not in load_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    assert types == {"f16"} or not emulated


def test_the_encoders_states_are_told_by_their_length_whatever_their_name():
    report = trtsub.explain(merged("audio"), context=40, dims={"source": (1, 9)}, **RTX)
    assert report.to_dict()["held_inputs"] == ["audio", "past.encoder.key", "past.encoder.value"]


def test_a_saved_prompt_needs_no_caches(bundle, tmp_path):
    np.savez(prompt := tmp_path / "prompt.npz", input_ids=tokens(1, 5))
    options = {"backend": "openvino", "context": 40, "require_full": True}
    trtsub.compile(decoder(), bundle, samples=prompt, **options)
    result = trtsub.verify(bundle, prompt)
    assert (result.ok, result.fallbacks) == (True, {})
    told = CliRunner().invoke(main, ["run", str(bundle), "--inputs", str(prompt)])
    assert (told.exit_code, "logits" in told.output) == (0, True)


@pytest.mark.parametrize("is_half", [False, True])
def test_the_overflow_watch_sums_no_whole_cache(is_half, bundle):
    proto = group_query()
    proto = convert_float_to_float16(proto) if is_half else proto
    report = trtsub.compile(proto, bundle, context=64, precision="fp16", backend="tensorrt-rtx")
    (engine,) = (each["engine"] for each in segments(report))
    nodes = onnx.load(bundle / "engine_0.onnx", load_external_data=False).graph.node
    caches = {*engine["cache"]["caches"], *engine["cache"]["caches"].values()}
    readers = {each.op_type for each in nodes if caches & {*each.input}}
    assert engine["overflow_sum"] and readers == {"TensorScatter", "TRT_Attention"}
