"""TensorRT's plugins for non-maximum suppression, around ONNX's own op for it."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite, optional

_ZERO, _HALF, _NONE = np.float32(0), np.float32(0.5), np.float32(-np.inf)


@dataclass(frozen=True)
class _Detections:
    """A fixed number for each picture, the best first. Those that are not found are zeros."""

    count: gs.Tensor
    is_found: gs.Tensor
    boxes: gs.Tensor
    scores: gs.Tensor
    classes: gs.Tensor


class EfficientNms(Converter):
    """EfficientNMS_TRT. The plugin looks at a few thousand candidates, and this at all of them."""

    ops = ("EfficientNMS_TRT",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        op, attrs, dtype = graph.op, node.attrs, node.inputs[0].dtype
        boxes, scores = _by_class(
            graph, node, attrs.get("background_class", -1), attrs.get("score_activation")
        )
        is_centred = attrs.get("box_coding", 0) == 1
        with graph.in_fp32():
            if (anchors := optional(node.inputs, 2)) is not None:
                anchors = op("Unsqueeze", graph.cast(anchors, np.float32), [1])
                if is_centred:
                    boxes = _decoded(graph, boxes, anchors)
                else:
                    boxes = op("Add", _ordered(graph, boxes), _ordered(graph, anchors))
            if is_centred:
                centres, sizes = graph.node("Split", boxes, [2, 2], axis=-1, outputs=2)
                ends = (op(each, centres, op("Mul", sizes, _HALF)) for each in ("Sub", "Add"))
                boxes = op("Concat", *ends, axis=-1)
        # It keeps a score that equals its threshold, and drops a box whose overlap does. ONNX does
        # neither. It takes no negative threshold for the overlap.
        least = np.nextafter(np.float32(attrs["score_threshold"]), _NONE)
        overlap = np.nextafter(np.float32(attrs["iou_threshold"]), _ZERO)
        limits = attrs["max_output_boxes"], overlap, least
        is_shared = graph.rank(node.inputs[0]) == 3 or graph.shape(node.inputs[0])[2] == 1
        kept = _kept(graph, boxes, scores, limits, is_shared, bool(attrs.get("class_agnostic")))
        found = _best(graph, boxes, kept, limits[0])
        reals = (graph.cast(each, dtype) for each in (found.boxes, found.scores))
        return (
            found.count,
            *reals,
            graph.cast(op("Where", found.is_found, found.classes, 0), np.int32),
        )


class BatchedNms(Converter):
    """BatchedNMS_TRT and BatchedNMSDynamic_TRT."""

    ops = "BatchedNMSDynamic_TRT", "BatchedNMS_TRT"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        op, attrs, dtype = graph.op, node.attrs, node.inputs[0].dtype
        boxes, scores = _by_class(graph, node, attrs.get("backgroundLabelId", -1), False)
        few = op("Min", op("Shape", scores, start=2), [attrs["topK"]])
        best, positions = graph.node("TopK", scores, few, outputs=2)
        scores = op(
            "ScatterElements", op("Expand", _NONE, op("Shape", scores)), positions, best, axis=2
        )
        limits = (
            attrs["keepTopK"],
            np.float32(attrs["iouThreshold"]),
            np.float32(attrs["scoreThreshold"]),
        )
        is_shared = bool(attrs.get("shareLocation", 1))
        if attrs.get("isNormalized", 1):
            kept = _kept(graph, boxes, scores, limits, is_shared, False)
        elif attrs.get("caffeSemantics", 1):
            # In pixels, it counts both ends of a box.
            with graph.in_fp32():
                areas = op("Add", _ordered(graph, boxes), np.array([0, 0, 1, 1], np.float32))
            kept = _kept(graph, areas, scores, limits, is_shared, False)
        else:
            kept = _kept_by_uneven_overlap(graph, boxes, best, positions, limits)
            kept = op(
                "ScatterElements", op("Expand", _NONE, op("Shape", scores)), positions, kept, axis=2
            )
        boxes = op("Clip", boxes, _ZERO, np.float32(1)) if attrs.get("clipBoxes", 1) else boxes
        found = _best(graph, boxes, kept, limits[0])
        classes = op("Where", found.is_found, found.classes, -1)
        # The older plugin's count has no axis beside the batch.
        count = op("Squeeze", found.count, [1]) if node.op == "BatchedNMS_TRT" else found.count
        return count, *(graph.cast(each, dtype) for each in (found.boxes, found.scores, classes))


def _by_class(
    graph: Rewrite, node: gs.Node, background: int, takes_sigmoid: object
) -> tuple[gs.Tensor, gs.Tensor]:
    """Boxes of [batch, 1 or classes, boxes, 4], and scores of [batch, classes, boxes]."""
    op, (boxes, scores) = graph.op, (graph.cast(each, np.float32) for each in node.inputs[:2])
    boxes = op("Unsqueeze", boxes, [2]) if graph.rank(node.inputs[0]) == 3 else boxes
    # Some exporters leave an axis of 1 after the classes.
    scores = op("Reshape", op("Sigmoid", scores) if takes_sigmoid else scores, [0, 0, -1])
    if background >= 0:
        is_background = op("Equal", op("Range", 0, graph.size(scores, 2), 1), background)
        scores = op("Where", is_background, _NONE, scores)
    return op("Transpose", boxes, perm=[0, 2, 1, 3]), op("Transpose", scores, perm=[0, 2, 1])


def _ordered(graph: Rewrite, boxes: gs.Tensor) -> gs.Tensor:
    """With the lesser corner first."""
    corners = graph.node("Split", boxes, [2, 2], axis=-1, outputs=2)
    return graph.op("Concat", graph.op("Min", *corners), graph.op("Max", *corners), axis=-1)


def _decoded(graph: Rewrite, boxes: gs.Tensor, anchors: gs.Tensor) -> gs.Tensor:
    (shifts, growths), (centres, sizes) = (
        graph.node("Split", each, [2, 2], axis=-1, outputs=2) for each in (boxes, anchors)
    )
    moved = graph.op("Add", graph.op("Mul", shifts, sizes), centres)
    return graph.op("Concat", moved, graph.op("Mul", graph.op("Exp", growths), sizes), axis=-1)


def _kept(
    graph: Rewrite,
    boxes: gs.Tensor,
    scores: gs.Tensor,
    limits: tuple[int, np.float32, np.float32],
    is_shared: bool,
    mixes_classes: bool,
) -> gs.Tensor:
    """The scores, with -inf for each that is suppressed or too low."""
    op, shape = graph.op, graph.op("Shape", scores)
    batch, classes, count = (graph.size(scores, axis) for axis in range(3))
    if is_shared and not mixes_classes:
        boxes = op("Squeeze", boxes, [1])
    else:
        # ONNX suppresses within each row of the batch and each class, among boxes that all share.
        rows, length = (batch, (classes, count)) if mixes_classes else ((batch, classes), count)
        boxes = graph.reshape(
            op("Expand", boxes, op("Concat", shape, [4], axis=0)), rows, length, 4
        )
        scores = graph.reshape(scores, rows, 1, length)
    picks = op("NonMaxSuppression", boxes, scores, [limits[0]], *(e.reshape(1) for e in limits[1:]))
    nothing = op("Expand", _NONE, op("Shape", scores))
    return op("Reshape", op("ScatterND", nothing, picks, op("GatherND", scores, picks)), shape)


def _kept_by_uneven_overlap(
    graph: Rewrite,
    boxes: gs.Tensor,
    best: gs.Tensor,
    positions: gs.Tensor,
    limits: tuple[int, np.float32, np.float32],
) -> gs.Tensor:
    """The `best` scores of each class, in their order, with -inf for each that is dropped.

    In pixels and without Caffe's semantics, the plugin counts both ends of a box in its area, and
    not in an intersection. ONNX's op has no such measure, so a Loop does the suppression.
    """
    op, one = graph.op, np.float32(1)
    with graph.in_fp32():
        every_class = op("Expand", boxes, op("Concat", op("Shape", best, end=2), [1, 1], axis=0))
        picks = op("Expand", op("Unsqueeze", positions, [3]), [4])
        chosen = _ordered(graph, op("GatherElements", every_class, picks, axis=2))
        low, high = graph.node("Split", chosen, [2, 2], axis=-1, outputs=2)
        areas = op("ReduceProd", op("Add", op("Sub", high, low), one), axes=[-1])
        # Each pair of a class's boxes, as [batch, classes, earlier, later].
        starts, ends = (
            op(extreme, op("Unsqueeze", each, [3]), op("Unsqueeze", each, [2]))
            for extreme, each in (("Max", low), ("Min", high))
        )
        shared = op("ReduceProd", op("Relu", op("Sub", ends, starts)), axes=[-1], keepdims=0)
        both = op("Sub", op("Add", areas, op("Transpose", areas, perm=[0, 1, 3, 2])), shared)
        is_near = graph.cast(op("Less", limits[1], op("Div", shared, both)), np.float32)
        suppresses = op("Trilu", is_near, 1)
        is_candidate = op("Unsqueeze", op("Less", limits[2], best), [2])
        candidates = graph.cast(is_candidate, np.float32)
    kept = _until_settled(graph, candidates, suppresses)
    return op("Where", graph.cast(op("Squeeze", kept, [2]), np.bool_), best, _NONE)


def _until_settled(graph: Rewrite, candidates: gs.Tensor, suppresses: gs.Tensor) -> gs.Tensor:
    """A candidate is kept if no kept one suppresses it. Each iteration settles one or more."""
    body = onnx.parser.parse_graph(
        """settle (int64 n, bool go, float[?,?,1,?] kept, float[?,?,1,?] all, float[?,?,?,?] pairs)
        => (bool goes_on, float[?,?,1,?] next, float[?,?,1,?] same_all, float[?,?,?,?] same_pairs) {
            hits = MatMul(kept, pairs)  left = Sub(all, hits)  next = Relu(left)
            change = Sub(next, kept)  changes = ReduceL1<keepdims = 0>(change)
            goes_on = Cast<to = 9>(changes)  same_all = Identity(all)  same_pairs = Identity(pairs)
        }"""
    )
    carried = candidates, candidates, suppresses
    iterations = graph.size(candidates, 3)
    return graph.node("Loop", iterations, np.True_, *carried, body=body, outputs=3)[0]


def _best(graph: Rewrite, boxes: gs.Tensor, kept: gs.Tensor, most: int) -> _Detections:
    op, count = graph.op, graph.size(kept, 2)
    padded = op("Pad", op("Flatten", kept), [0, 0, 0, most], _NONE)
    scores, positions = graph.node("TopK", padded, [most], outputs=2)
    is_found = op("Greater", scores, _NONE)
    rows = op("Reshape", boxes, [0, -1, 4])
    own = op("Unsqueeze", op("Mod", positions, graph.size(rows, 1)), [2])
    taken = op("GatherElements", rows, op("Expand", own, [1, 1, 4]), axis=1)
    return _Detections(
        count=op("ReduceSum", graph.cast(is_found, np.int32), [1]),
        is_found=is_found,
        boxes=op("Where", op("Unsqueeze", is_found, [2]), taken, _ZERO),
        scores=op("Where", is_found, scores, _ZERO),
        classes=op("Div", positions, count),
    )
