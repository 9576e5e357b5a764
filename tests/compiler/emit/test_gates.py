import numpy as np
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import layout, model, normal, random_feed
from trtsub.cli import main

SPLIT = model(
    "(float[2,64] x) => (float[2,64] y) { a = MatMul(x, w)  c = Cos(a)  y = MatMul(c, w) }",
    w=normal(64, 64) / 8,
)
PARTED = {"cpu_ops": "Cos", "offload": "all"}


@pytest.fixture(scope="module")
def parted(tmp_path_factory):
    path = tmp_path_factory.mktemp("gates") / "parted"
    trtsub.compile(SPLIT, path, backend="openvino", cache_dir=False, **PARTED)
    return path


def test_every_failed_gate_names_its_figure_and_the_older_bundle_stays(bundle):
    trtsub.compile(SPLIT, bundle, precision="fp16", min_offload=1, max_engines=1, min_lowered=1)
    gates = {"min_offload": "99.9%", "max_engines": 1, "min_lowered": 0.9}
    with pytest.raises(trtsub.CompileError) as raised:
        trtsub.compile(SPLIT, bundle, precision="fp16", fp32_nodes="y", **PARTED, **gates)
    assert "min_offload is 99.9%, but engines hold 99.61% of the FLOPs.\n  Cos 'c'" in str(
        raised.value
    )
    assert "max_engines is 1, but the model takes 2 engines" in str(raised.value)
    assert "min_lowered is 90%, but 50% of the Conv" in str(raised.value)
    assert layout(trtsub.explain(bundle)) == ["engine: a c y"]


def test_a_near_miss_does_not_read_as_a_pass():
    proto = model(
        "(float[1,32768] x) => (float[1,1] y) { a = MatMul(x, w)  y = Cos(a) }", w=normal(32768, 1)
    )
    with pytest.raises(trtsub.CompileError, match=r"is 100%, but engines hold 99\.99% "):
        trtsub.explain(proto, min_offload=1, **PARTED)


@pytest.mark.parametrize(
    "options",
    [{"precision": "int8", "weight_only": True}, {"precision": "fp16", "cpu_ops": "MatMul"}],
)
def test_narrow_weights_alone_and_work_on_the_cpu_are_not_lowered(options):
    with pytest.raises(trtsub.CompileError, match="but 0% of the Conv"):
        trtsub.explain(SPLIT, min_lowered="1%", **options)


@pytest.mark.parametrize("share", [99, "101%", -0.1, "nan", "0,99", "", True])
def test_what_is_no_share(share):
    with pytest.raises(trtsub.OptionError, match=r"such as 0\.99 or 99%"):
        trtsub.explain(SPLIT, min_offload=share)


def test_flags_and_config_keys_gate_a_compiled_bundle(parted, tmp_path):
    def status(*flags):
        return CliRunner().invoke(main, ["explain", str(parted), *flags]).exit_code

    (config := tmp_path / "ci.toml").write_text('Min-Offload = " 99 % "\nmax_engines = 1')
    assert status("--config", str(config)) == 1
    assert status("--config", str(config), "--max-engines", "2", "--min-lowered", "0") == 0
    assert status("--min-offload", "0.999") == status("--min-lowered", "5%") == 1


def test_require_plans(parted, bundle, no_gpu):
    assert trtsub.verify(parted, random_feed(SPLIT), require_plans=True).ok
    for options in {}, {"cpu_ops": "MatMul,Cos"}:
        trtsub.compile(SPLIT, bundle, **options)
        assert trtsub.verify(bundle).ok
        result = CliRunner().invoke(main, ["verify", str(bundle), "--require-plans"])
        assert (result.exit_code, "but no plan ran" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("node", "share"),
    [
        (
            'com.microsoft.MoE<k = 2, activation_type = "silu">(h, scores, experts, "", experts)',
            1 / 5,
        ),
        (
            "com.microsoft.MatMulBnb4<K = 32, N = 32, block_size = 32, quant_type = 1>(h, packed, peaks)",
            1 / 2,
        ),
        ('com.microsoft.CDist<metric = "euclidean">(h, w)', 1 / 2),
    ],
    ids=["experts", "4 bits", "an op that goes by its weights"],
)
def test_work_on_the_cpu_is_never_free(node, share):
    proto = model(
        f"(float[4,32] x, float[4,4] scores) => (float[4,32] y) {{ h = MatMul(x, w)  y = {node} }}",
        w=normal(32, 32),
        experts=normal(4, 32, 32),
        packed=np.zeros(512, np.uint8),
        peaks=np.ones(32, "f"),
    )
    report = trtsub.explain(proto, cpu_nodes="y", offload="all").to_dict()
    assert report["offloaded_flops"] == pytest.approx(share)
    assert report["work_by_precision"]["cpu"] == pytest.approx(1 - share)
