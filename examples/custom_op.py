"""A custom op, example::SoftClip, taken into an engine by a teller and a converter.

Run this file, or pass it to the command line: trtsub compile model.onnx --plugin custom_op.py
"""

import numpy as np
import onnx

import trtsub

MODEL = """<ir_version: 9, opset_import: ["": 18, "example": 1]>
clipper (float[2,4] x) => (float[2,4] y) { y = example.SoftClip<limit = 3.0>(x) }"""


class SoftClipTeller(trtsub.Teller):
    def tell(self, node, graph):
        if node.op == "SoftClip" and node.attrs["limit"] > 1000:
            return trtsub.Verdict.refuse(f"its limit is {node.attrs['limit']}; up to 1000 passes")
        return trtsub.Verdict.accept()


class SoftClip(trtsub.Converter):
    """limit * tanh(x / limit)"""

    ops = ("example::SoftClip",)

    def convert(self, node, graph):
        (x,) = node.inputs
        limit = np.array(node.attrs["limit"], x.dtype)
        return graph.op("Mul", graph.op("Tanh", graph.op("Div", x, limit)), limit)


def main():
    model = onnx.parser.parse_model(MODEL)
    x = np.linspace(-9, 9, 8, dtype=np.float32).reshape(2, 4)
    trtsub.check_converter(SoftClip(), model, [{"x": x}], expected=[[3 * np.tanh(x / 3)]])
    plugins = {"tellers": [SoftClipTeller()], "converters": [SoftClip()]}
    print(trtsub.compile(model, "clipper.trtsub", require_full=True, **plugins))
    with trtsub.load("clipper.trtsub") as session:
        print(session.run(None, {"x": x})[0])


if __name__ == "__main__":
    main()
