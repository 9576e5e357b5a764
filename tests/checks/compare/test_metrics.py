"""Built-in metrics, and a user's own by its name, from Python, the command line and a config."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import model, normal
from trtsub.checks.compare.metrics import BuiltInMetric
from trtsub.cli import main

# The offset leaves each row's order and direction as they are, and costs `detail` its bits.
PROTO = model(
    """(float[8,16] x) => (float[8,16] scores, float[8,16] detail) {
        scores = MatMul(x, w)  high = Add(scores, offset)  detail = Sub(high, offset) }""",
    w=normal(16, 16) / 4,
    offset=np.float32(100),
)
FEEDS = [{"x": normal(8, 16)}]
LOGITS = np.float32([[0, np.log(3), -np.inf], [2, 1, 0]])


@pytest.mark.parametrize(
    ("name", "got", "wanted", "error"),
    [
        ("cosine", [[1, 0], [0, 0], [3, 3]], [[1, 1], [0, 0], [1, 1]], 1 - 0.5**0.5),
        ("cosine", [[0, 0]], [[1, 1]], 1),
        ("cosine", LOGITS, LOGITS, 0),
        ("top1", [[1, 2], [2, 1], [1, 2]], [[1, 9], [1, 2], [5, 5]], 1 / 3),
        ("top1", [[np.nan, 0]], [[1, 0]], 1),
        ("kl", LOGITS + 5, LOGITS, 0),
        ("kl", [[0, 0, -np.inf]], LOGITS[:1], 0.25 * np.log(0.5) + 0.75 * np.log(1.5)),
        ("kl", [[0.5, 0.5]], [[0.25, 0.75]], 0.25 * np.log(0.5) + 0.75 * np.log(1.5)),
    ],
)
def test_the_built_in_metrics(name, got, wanted, error):
    found = BuiltInMetric(name)({"y": np.float32(got)}, {"y": np.float32(wanted)})
    assert found == pytest.approx(error, abs=1e-6)


def compiled(bundle, **options):
    options |= {"precision": "fp16", "samples": FEEDS, "offload": "all", "require_full": True}
    return trtsub.compile(PROTO, bundle, **options).to_dict()["accuracy"]


def test_a_bundle_stores_a_built_in_metric(bundle):
    assert compiled(bundle)["raised"]
    accuracy = compiled(bundle, metric=" Cosine")
    assert (accuracy["raised"], accuracy["by_metric"]) == ([], True)
    result = trtsub.verify(bundle, FEEDS)
    assert result.ok and "metric is cosine" in str(result)
    assert not trtsub.verify(bundle, FEEDS, tolerance=1e-9).ok


@pytest.mark.parametrize("name", ["top-1", "KL"])
def test_a_metric_of_scores_leaves_the_other_outputs_to_their_tolerance(name, bundle):
    assert compiled(bundle, metric=name)["raised"]
    notes = {n: each.note for n, each in trtsub.verify(bundle, FEEDS).outputs.items()}
    assert notes == {"scores": "by the metric", "detail": ""}


def test_a_function_by_its_name(tmp_path, monkeypatch):
    (folder := tmp_path / "my task").mkdir()
    (folder / "judge.py").write_text("def lenient(outputs, reference):\n    return 0.001\n")
    (folder / "c.toml").write_text(
        'metric = "judge:lenient"\nprecision = "fp16"\noffload = "all"\n'
    )
    onnx.save(PROTO, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **FEEDS[0])
    monkeypatch.chdir(tmp_path)

    def run(*words):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        return result.exit_code, result.output

    assert (
        "Error 0.001 by the metric"
        in run("compile", "m.onnx", "-o", "b", "--config", "my task/c.toml")[1]
    )
    status, text = run("verify", "b", "--inputs", "in.npz")
    assert status == 1 and "compiled with a metric" in text and "on request 'in.npz'" in text
    assert run("verify", "b", "--inputs", "in.npz", "--metric", "my task/judge.py:lenient")[0] == 0


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("cosin", "Did you mean 'cosine'"),
        ("absent:f", "does not load"),
        ("math:tan_", "no function 'tan_'"),
    ],
)
def test_a_mistake_is_named(metric, message, bundle):
    with pytest.raises(trtsub.OptionError, match=message):
        trtsub.compile(PROTO, bundle, metric=metric)


def test_a_metric_that_would_pass_any_answer_is_refused(bundle):
    proto = model("(float[8,16] x) => (float[8,1] y) { y = MatMul(x, w) }", w=normal(16, 1))
    with pytest.raises(trtsub.OptionError, match="several values"):
        trtsub.compile(proto, bundle, metric="top1")
