"""Detectors in the shape that YOLO and Mask R-CNN are exported in, with random weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.downloads import made_once


class _Net:
    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def op(self, op, *inputs, outputs=1, **attrs):
        names = [f"{op}_{len(self.nodes)}_{n}" for n in range(outputs)]
        reads = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, reads, names, f"{op}_{len(self.nodes)}", **attrs))
        return names[0] if outputs == 1 else names

    def weight(self, *shape):
        scale = np.sqrt(2 / np.prod(shape[1:]))
        return self.random.standard_normal(shape, np.float32) * np.float32(scale)

    def conv(self, x, before, after, size=3, stride=1, active=True):
        y = self.op(
            "Conv",
            x,
            self.weight(after, before, size, size),
            strides=[stride] * 2,
            pads=[size // 2] * 4,
        )
        return self.op("Relu", y) if active else y

    def linear(self, x, before, after):
        return self.op("Gemm", x, self.weight(after, before), transB=1)

    def pyramid(self, width):
        """Feature maps by stride, each mixed with the coarser ones."""
        x, before, maps = "image", 3, {}
        for level, after in enumerate((16, 32, 64, 128, 256), 1):
            x, before = self.conv(self.conv(x, before, after, stride=2), after, after), after
            if level > 2:
                maps[2**level] = self.conv(x, after, width, 1)
        for stride in 16, 8:
            coarse = self.op("Resize", maps[2 * stride], "", [1.0, 1.0, 2.0, 2.0])
            maps[stride] = self.conv(self.op("Add", maps[stride], coarse), width, width)
        return maps

    def dense_boxes(self, maps, width, side, classes):
        """A box and its scores for each cell: [1, cells, 4] and [1, cells, classes]."""
        found = []
        for stride, features in maps.items():
            raw = self.conv(self.conv(features, width, width), width, 4 + classes, 1, active=False)
            # Random weights give large numbers, whose scores would all round to 1.
            raw = self.op("Mul", raw, 0.1)
            raw = self.op(
                "Transpose", self.op("Reshape", raw, [1, 4 + classes, -1]), perm=[0, 2, 1]
            )
            reach, scores = self.op(
                "Split", self.op("Sigmoid", raw), [4, classes], axis=2, outputs=2
            )
            cells = np.indices((side // stride,) * 2).reshape(2, -1).T[:, [1, 0, 1, 0]] + 0.5
            reach = self.op("Mul", reach, np.float32([-4, -4, 4, 4]) * stride)
            found.append((self.op("Add", reach, np.float32(cells * stride)), scores))
        return (self.op("Concat", *each, axis=1) for each in zip(*found, strict=True))

    def suppressed(self, boxes, scores, most, floor):
        """The boxes that are kept, with their scores and classes."""
        scores = self.op("Transpose", scores, perm=[0, 2, 1])
        kept = self.op("NonMaxSuppression", boxes, scores, [most], [0.5], [floor])
        boxes = self.op("GatherND", boxes, self.op("Gather", kept, [0, 2], axis=1))
        return boxes, self.op("GatherND", scores, kept), self.op("Gather", kept, 1, axis=1)

    def pooled(self, maps, width, boxes, size):
        """Each box is pooled from the level that suits its area."""
        near, far = self.op("Split", boxes, [2, 2], axis=1, outputs=2)
        area = self.op("ReduceProd", self.op("Sub", far, near), [1], keepdims=0)
        level = self.op("Floor", self.op("Div", self.op("Log", area), 2 * np.log(2, dtype="f")))
        level = self.op("Clip", self.op("Sub", level, 2.0), 3.0, 5.0)
        shape = self.op("Concat", self.op("Shape", area), [width, size, size], axis=0)
        result = self.op("ConstantOfShape", shape)
        for stride, features in maps.items():
            rows = self.op(
                "Transpose", self.op("NonZero", self.op("Equal", level, float(np.log2(stride))))
            )
            picture = self.op("Mul", self.op("Squeeze", rows, [1]), 0)
            attrs = {"output_height": size, "output_width": size, "sampling_ratio": 2}
            regions = self.op("GatherND", boxes, rows)
            part = self.op(
                "RoiAlign", features, regions, picture, spatial_scale=1 / stride, **attrs
            )
            result = self.op("ScatterND", result, rows, part)
        return result

    def save(self, path, side, **outputs):
        self.nodes += [helper.make_node("Identity", [v], [k], k) for k, v in outputs.items()]
        image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, 3, side, side))
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "detector", [image], results, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)

    def _constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"constant_{len(self.weights)}"))
        return self.weights[-1].name


@made_once
def yolo(path):
    net = _Net()
    boxes, scores = net.dense_boxes(net.pyramid(64), 64, 640, 80)
    boxes, scores, labels = net.suppressed(boxes, scores, 2**63 - 1, 0.9)
    net.save(path, 640, boxes=boxes, scores=scores, labels=labels)


@made_once
def mask_rcnn(path):
    net, width = _Net(), 64
    maps = net.pyramid(width)
    proposals, _, _ = net.suppressed(*net.dense_boxes(maps, width, 512, 1), 300, 0.5)
    features = net.op("Flatten", net.pooled(maps, width, proposals, 7))
    hidden = net.op("Relu", net.linear(features, width * 49, 512))
    scores = net.op("Softmax", net.linear(hidden, 512, 5))
    boxes = net.op("Add", proposals, net.op("Tanh", net.linear(hidden, 512, 4)))
    boxes, scores, labels = net.suppressed(
        *(net.op("Unsqueeze", each, [0]) for each in (boxes, scores)), 20, 0.3
    )
    masks = net.conv(net.conv(net.pooled(maps, width, boxes, 14), width, width), width, width)
    masks = net.op("ConvTranspose", masks, net.weight(width, 5, 2, 2), strides=[2, 2])
    net.save(path, 512, boxes=boxes, scores=scores, labels=labels, masks=net.op("Sigmoid", masks))
