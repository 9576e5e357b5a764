"""Models with TensorRT's own ops, or in bfloat16, neither of which ONNX Runtime runs."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import trtsub
from tests.support import cpu_reasons, model, normal, runs


def with_trt(proto):
    proto.opset_import.append(onnx.helper.make_opsetid("trt", 1))
    return proto


@pytest.fixture
def answer(bundle, gpu):
    def compile_and_run(proto, feed, **options):
        report = trtsub.compile(proto, bundle, offload="all", **options)
        gpu.know(bundle)
        assert trtsub.verify(bundle, [feed]).ok
        with trtsub.load(bundle, fallback="error") as session:
            return report, session.run(None, feed)

    return compile_and_run


def test_model_optimizers_fp8(answer):
    x, w = normal(2, 16), normal(16, 16) / 4
    proto = model(
        """(float[2,16] x) => (float[2,16] y) {
            q = trt.TRT_FP8QuantizeLinear(x, s)  d = trt.TRT_FP8DequantizeLinear(q, s)
            wq = trt.TRT_FP8QuantizeLinear(w, s)  wd = trt.TRT_FP8DequantizeLinear(wq, s)
            y = MatMul(d, wd) }""",
        opset=17,
        s=np.float32(2**-6),
        w=w,
    )
    report, (y,) = answer(with_trt(proto), {"x": x}, require_full=True, target="8.9")
    x, w = ((64 * each).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 64 for each in (x, w))
    np.testing.assert_allclose(y, x @ w, 1e-4, 1e-5)
    assert list(report.to_dict()["work_by_precision"]) == ["fp8"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_model_optimizers_int4(answer, is_stored):
    x, steps, scales = normal(2, 64), (3 * normal(64, 8)).round().clip(-8, 7), 1 + normal(2, 8) ** 2
    real = steps * scales.repeat(32, 0)
    first = (
        "" if is_stored else "stored = trt.TRT_INT4QuantizeLinear<axis = 0, block_size = 32>(w, s)"
    )
    proto = model(
        f"""(float[2,64] x) => (float[2,8] y) {{ {first}
            d = trt.TRT_INT4DequantizeLinear<axis = 0, block_size = 32>(stored, s)  y = MatMul(x, d) }}""",
        opset=17,
        s=scales,
        **{"stored": steps.astype(np.int8)} if is_stored else {"w": real},
    )
    report, (y,) = answer(with_trt(proto), {"x": x}, require_full=True)
    np.testing.assert_allclose(y, x @ real, 1e-4, 1e-4)
    assert list(report.to_dict()["work_by_precision"]) == ["fp32 with int4 weights"]


def greedy(boxes, scores, most, mixes_classes):
    """Each pick's score, class and box, by the plugins' description. Class 0 is the background."""
    picks = []
    for flat in np.argsort(-scores, None):
        number, label = divmod(flat, scores.shape[1])
        box = boxes[number, label % boxes.shape[1]]

        def overlap(other, box=box):
            sides = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(0)
            areas = (np.prod(each[2:] - each[:2]) for each in (box, other))
            return sides.prod() / (sum(areas) - sides.prod())

        rivals = (each for _, own, each in picks if mixes_classes or own == label)
        if label and scores[number, label] > 0.6 and all(overlap(each) <= 0.3 for each in rivals):
            picks.append((scores[number, label], label, box))
    return picks[:most]


EFFICIENT = """EfficientNMS_TRT<background_class = 0, score_threshold = 0.6, iou_threshold = 0.3,
    max_output_boxes = 12, class_agnostic = {}>"""
BATCHED = """BatchedNMSDynamic_TRT<backgroundLabelId = 0, scoreThreshold = 0.6, iouThreshold = 0.3,
    topK = 50, keepTopK = 12, numClasses = 3, shareLocation = {}>"""


@pytest.mark.parametrize(
    ("op", "own_boxes", "mixes_classes"),
    [
        (EFFICIENT.format(0), 1, False),
        (EFFICIENT.format(1), 1, True),
        (EFFICIENT.format(0), 3, False),
        (BATCHED.format(1), 1, False),
        (BATCHED.format(0), 3, False),
    ],
    ids=["efficient", "agnostic", "by class", "batched", "batched by class"],
)
def test_the_plugins_for_nms(answer, op, own_boxes, mixes_classes):
    random = np.random.default_rng(0)
    corners = 0.5 * random.random((2, 20, own_boxes, 2), np.float32)
    feed = {"boxes": np.concatenate([corners, corners + 0.4], -1), "raw": normal(2, 20, 3)}
    proto = model(
        f"""(float[2,20,{own_boxes},4] boxes, float[2,20,3] raw) => (int32[2,1] count,
            float[2,12,4] found, float[2,12] best, {"int32" if "Eff" in op else "float"}[2,12] labels) {{
            scores = Sigmoid(raw)  count, found, best, labels = {op}(boxes, scores) }}"""
    )
    report, (count, found, best, labels) = answer(proto, feed)
    for n in range(2):
        picks = greedy(feed["boxes"][n], 1 / (1 + np.exp(-feed["raw"][n])), 12, mixes_classes)
        assert count[n, 0] == len(picks) > 1
        for got, wanted in zip((best, labels, found), zip(*picks, strict=True), strict=True):
            np.testing.assert_allclose(got[n, : len(picks)], wanted, 1e-5)
        assert not found[n, len(picks) :].any()
    assert "scores" not in cpu_reasons(report)


def one_class(answer, op, count_shape="[1,1]", **feed):
    """The outputs of a plugin that keeps up to three boxes of one picture."""
    feed = {name: np.float32([each]) for name, each in feed.items()}
    inputs = ", ".join(f"float{list(each.shape)} {name}" for name, each in feed.items())
    labels = "int32" if "Efficient" in op else "float"
    outputs = f"int32{count_shape} n, float[1,3,4] b, float[1,3] s, {labels}[1,3] c"
    return answer(
        model(f"({inputs}) => ({outputs}) {{ n, b, s, c = {op}({', '.join(feed)}) }}"), feed
    )[1]


PIXELS = """<shareLocation = 1, backgroundLabelId = -1, numClasses = 1, topK = 3, keepTopK = 3,
    scoreThreshold = 0.1, iouThreshold = 0.6, isNormalized = 0, clipBoxes = 0, caffeSemantics = {}>"""
CORNERS = """EfficientNMS_TRT<score_threshold = 0.1, iou_threshold = 0.5, max_output_boxes = 3,
    background_class = -1, score_activation = 0, box_coding = 0>"""
SCORES = [[0.9], [0.8], [0.7]]


@pytest.mark.parametrize(
    ("caffe", "heights", "kept"),
    [
        # With both ends counted in the areas alone, the first two overlap by 80 / 140.
        (0, [10, 8, 1], [0.9, 0.8, 0.7]),
        (1, [10, 8, 1], [0.9, 0.7, 0]),
        # The second is dropped, so it does not suppress the third.
        (0, [100, 80, 60], [0.9, 0.7, 0]),
    ],
)
def test_the_overlap_of_boxes_in_pixels(caffe, heights, kept, answer):
    boxes = [[[0, 0, 10, each]] for each in heights]
    found = one_class(answer, f"BatchedNMSDynamic_TRT{PIXELS.format(caffe)}", x=boxes, p=SCORES)
    np.testing.assert_allclose(found[2][0], kept, 1e-6)


def test_the_older_plugins_count_has_one_axis(answer):
    op, boxes = f"BatchedNMS_TRT{PIXELS.format(1)}", [[[0, 0, 1, 1]]] * 3
    assert one_class(answer, op, "[1]", x=boxes, p=SCORES)[0].tolist() == [1]


def test_an_overlap_that_equals_the_threshold_suppresses(answer):
    boxes = [[0, 0, 4, 4], [0, 0, 4, 2], [9, 9, 10, 10]]
    assert one_class(answer, CORNERS, x=boxes, p=SCORES)[0].item() == 2


def test_corners_are_ordered_before_their_anchors_are_added(answer):
    given = {"x": [[1, 1, -1, -1]] * 3, "p": SCORES, "anchors": [[20, 20, 10, 10]] * 3}
    assert one_class(answer, CORNERS, **given)[1][0, 0].tolist() == [9, 9, 21, 21]


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_a_model_in_bfloat16_runs_in_an_engine_and_on_the_cpu(bundle, gpu, backend):
    x, w = (each.astype(ml_dtypes.bfloat16) for each in (normal(9, 32), normal(32, 32) / 6))
    text = """(bfloat16[N,32] x) => (bfloat16[N,32] y, float[N,32] wide) {
        m = MatMul(x, w)  s = Sigmoid(m)  y = Mul(m, s)  wide = Cast<to = 1>(y) }"""
    proto = model(text, opset=22, w=w)
    report = trtsub.compile(proto, bundle, backend=backend, dims={"N": (1, 4)}, require_full=True)
    assert list(report.to_dict()["work_by_precision"]) == ["bf16"]
    assert [each for each in report.to_dict()["warnings"] if "This CPU has no" not in each] == []
    # The stand-in computes with ONNX Runtime, which has no product in bfloat16.
    gpu.know(bundle, computes=model(text.replace("bfloat16", "float"), w=w.astype(np.float32)))
    product = x.astype(np.float32) @ w.astype(np.float32)
    with trtsub.load(bundle, fallback="silent") as session:
        assert session.get_inputs()[0].type == "tensor(bfloat16)"
        for count in (4, 9):
            y, wide = session.run(None, {"x": x[:count]})
            assert (y.dtype, wide.dtype) == (x.dtype, np.float32)
            expected = (product / (1 + np.exp(-product)))[:count]
            np.testing.assert_allclose(y.astype(np.float32), expected, 0.03, 0.03)
    assert runs(session) == {"engine_0": (1, 1)}
