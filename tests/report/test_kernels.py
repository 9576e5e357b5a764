import json
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_rtx
from click.testing import CliRunner

import trtsub
from tests.support import cpu_reasons, kernels, model, normal, random_feed, segments
from trtsub.backends import worker
from trtsub.backends.tensorrt.kernels import from_inspector
from trtsub.cli import main


def attention(on_scores="Identity"):
    return model(
        f"""(float[2,4,16,32] x) => (float[2,4,16,32] y) {{
            q = MatMul(x, w)  kt = Transpose<perm = [0,1,3,2]>(x)  s = MatMul(q, kt)  t = {on_scores}(s)  p = Softmax(t)  y = MatMul(p, x) }}""",
        w=normal(32, 32) / 30,
    )


LAYERS = model(
    "(float[8,64] x, float[1,16,8,8] i) => (float[8,64] y, float[1,16,8,8] c) { y = MatMul(x, w)  c = Conv(i, k) }",
    w=normal(64, 64),
    k=normal(16, 16, 1, 1),
)


def head(report):
    return str(report).split("\n\n")[0]


def test_kernels_carry_the_models_names_whatever_those_hold(bundle):
    proto, name = attention(), "soft], LayerType: x\nName: [max] \u00e9 | \x1b[2J"
    proto.graph.node[4].name = name
    report = trtsub.compile(proto, bundle, precision="fp16")
    found = kernels(report)
    (fused,) = [each for each in found["list"] if each["kind"] == "attention"]
    assert (found["fused_attention"], found["count"], fused["precision"]) == (
        1,
        len(found["list"]),
        "fp16",
    )
    assert {"s", name, "y"} <= set(fused["nodes"])
    assert ("1 of 1" in str(report), report.to_dict()["warnings"]) == (True, [])
    listed = CliRunner().invoke(main, ["explain", str(bundle), "--kernels"]).stdout
    assert (fused["name"] in listed, "\x1b" in listed) == (True, False)


def test_kernels_are_cached_with_the_plan_and_rebuilt_with_it(bundle, monkeypatch):
    first = kernels(trtsub.compile(attention(), bundle, precision="fp16", target="8.9"))
    with monkeypatch.context() as patch:
        patch.delattr(worker.Worker, "attempt")
        assert kernels(trtsub.compile(attention(), bundle, precision="fp16", target="8.9")) == first
    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["program"]["segments"][0]["kernels"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert kernels(trtsub.explain(bundle)) is None
    assert kernels(trtsub.rebuild(bundle, target="8.9")) == first


def test_no_kernels_are_claimed_where_none_are_told(bundle):
    assert kernels(trtsub.explain(attention())) is None
    assert kernels(trtsub.compile(attention(), bundle, backend="openvino")) is None


@pytest.mark.parametrize(
    ("on_scores", "precision", "hint"),
    [("Tanh", "fp16", "A Tanh caps its scores"), ("Identity", "int8", "int8+fp16")],
)
def test_attention_that_is_not_fused(on_scores, precision, hint, bundle):
    proto = attention(on_scores)
    report = trtsub.compile(proto, bundle, precision=precision, samples=[random_feed(proto)])
    assert any(
        "1 attention did not fuse, at p" in each and hint in each
        for each in report.to_dict()["warnings"]
    )


@pytest.mark.parametrize("order", [("prefill", "decode"), ("decode", "prefill")])
def test_each_profile_is_counted_by_itself(order, bundle):
    proto = model(
        """(float[1,4,S,64] q, float[1,4,S,64] k) => (float[1,4,S,64] y) {
            kt = Transpose<perm = [0,1,3,2]>(k)  s = MatMul(q, kt)  p = Softmax(s)  y = MatMul(p, k) }"""
    )
    sizes = {"prefill": (2, 64, 128), "decode": 1}
    profiles = {name: {"dims": {"S": sizes[name]}} for name in order}
    trtsub.compile(proto, bundle, precision="fp16", target="8.9", profiles=profiles)
    report = trtsub.explain(bundle)
    found = segments(report)[0]["kernels_by_profile"]
    assert {name: each["fused_attention"] for name, each in found.items()} == {
        "prefill": 1,
        "decode": 0,
    }
    assert kernels(report) == found[order[0]]
    assert all(any("p" in k["nodes"] for k in each["list"]) for each in found.values())
    assert "1 attention did not fuse in the profile decode, at p" in str(report)
    assert "engine_0 (decode)" in str(report)


def test_work_that_stays_wide_is_told_at_the_head(bundle):
    feed = random_feed(LAYERS)
    report = trtsub.compile(
        LAYERS, bundle, precision="fp16", samples=[feed | {"x": feed["x"] * 1e5}]
    )
    assert "Only 33.3% of the Conv and MatMul work is in fp16" in head(report)
    assert "1 product came out wider than was asked, in fp32: y." in report.to_dict()["warnings"]


@pytest.mark.parametrize(
    ("target", "precision", "alert", "work"),
    [
        (
            "7.5",
            "fp32",
            "Use fp16, or standard TensorRT. Install trtsub's `tensorrt` extra",
            {"cpu", "fp32"},
        ),
        ("7.5", "bf16", "sm75 has no bf16", {"cpu", "fp32"}),
        ("8.6", "fp8+fp16", "sm86 has no fp8, which needs compute capability 8.9", {"fp16"}),
    ],
)
def test_a_target_that_cannot_run_the_precision(target, precision, alert, work, bundle):
    options = {"target": target, "precision": precision, "offload": "all"}
    report = trtsub.compile(LAYERS, bundle, samples=[random_feed(LAYERS)], **options)
    assert alert in head(report)
    assert set(report.to_dict()["work_by_precision"]) == work


def test_another_refusal_does_not_cost_turing_its_products(bundle):
    proto = model(
        """(float[1,8,4] boxes, float[1,1,8] x) => (int64[K,3] kept) {
            scores = MatMul(x, w)  kept = NonMaxSuppression(boxes, scores, most) }""",
        w=normal(8, 8),
        most=[2],
    )
    report = trtsub.compile(proto, bundle, target="7.5", precision="fp16", offload="all")
    assert list(cpu_reasons(report)) == ["kept"]


def test_the_default_targets_all_have_the_precision_and_int8_convolutions_are_warned_of(
    bundle, no_gpu
):
    report = trtsub.compile(
        LAYERS, bundle, precision="fp8", samples=[random_feed(LAYERS)]
    ).to_dict()
    assert not {"sm80", "sm86"} & set(report["target"])
    assert "takes more kernels than fp16" in report["warnings"][0]


def test_a_node_that_fails_in_a_lower_precision_costs_only_itself(bundle, monkeypatch):
    attempt = worker.Worker.attempt

    def refusing(self, job):
        return (
            worker.Outcome("no such kernel") if b"w2/float16" in job.model else attempt(self, job)
        )

    monkeypatch.setattr(worker.Worker, "attempt", refusing)
    lines = " ".join(f"m{n + 1} = MatMul(m{n}, w{n + 1})" for n in range(4))
    proto = model(
        f"(float[8,8] m0) => (float[8,8] m4) {{ {lines} }}",
        **{f"w{n}": np.eye(8, dtype="f") * n for n in range(1, 5)},
    )
    report = trtsub.compile(proto, bundle, precision="fp16", cache_dir=False)
    assert [node["precision"] for node in segments(report)[0]["nodes"]] == [
        "fp16",
        "fp32",
        "fp16",
        "fp16",
    ]


def test_standard_tensorrts_inspector():
    layers = [
        {"Name": "w", "LayerType": "Constant", "Inputs": []},
        {
            "Name": "c + r",
            "LayerType": "CaskConvolution",
            "Inputs": [{"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}],
            "Metadata": "[ONNX Layer: c]\x1e[ONNX Layer: r]",
        },
        {
            "Name": "_gemm_mha_v2_myl0_4",
            "LayerType": "kgen",
            "Inputs": [{"Format/Datatype": "Half"}],
        },
        {
            "Name": "_gemv_mha_v1_myl1_4",
            "LayerType": "kgen",
            "Inputs": [{"Name": "q [profile 1]", "Format/Datatype": "Half"}],
        },
        {"Name": "__myl_Add_myl1_5", "LayerType": "kgen", "Inputs": []},
    ]
    inspector = SimpleNamespace(get_engine_information=lambda form: json.dumps({"Layers": layers}))
    engine = SimpleNamespace(
        create_engine_inspector=lambda: inspector,
        num_optimization_profiles=2,
        get_device_memory_size_for_profile_v2=[64, 32].__getitem__,
    )
    found = from_inspector(tensorrt_rtx, engine)
    assert [(each.kind, each.precision, each.nodes) for each in found.launches] == [
        ("convolution", "fp16", ("c", "r")),
        ("attention", "fp16", ()),
    ]
    (step,) = found.later_profiles
    assert ([each.kind for each in step.launches], step.scratch_bytes) == (
        ["attention", "kgen"],
        32,
    )


def test_narrow_weights_count_as_the_precision_that_was_asked(bundle):
    proto = model("(float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    report = trtsub.compile(proto, bundle, backend="openvino", precision="int4+fp16")
    assert "with int4 weights" in head(report)
    assert "Only" not in head(report)
