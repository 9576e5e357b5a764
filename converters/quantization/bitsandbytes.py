import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# What each code of four bits stands for, by quant_type: FP4 with its sign, and QLoRA's NF4.
_LEVELS = {
    0: [*_FP4, *-_FP4],
    1: [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
}


class MatMulBnb4(Converter):
    """Weights in bitsandbytes' FP4 or NF4, as real numbers. No backend has those levels."""

    ops = ("com.microsoft::MatMulBnb4",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        (x, packed, scales), attrs = node.inputs, node.attrs
        if not (isinstance(packed, gs.Constant) and isinstance(scales, gs.Constant)):
            raise Decline("its weights are not constants")
        if attrs["quant_type"] not in _LEVELS or not attrs.get("transB", 1):
            raise Decline("it covers the forward product with FP4 or NF4")
        count = attrs["N"] * attrs["K"]
        codes = np.stack(np.divmod(packed.values.ravel(), 16), axis=1).ravel()[:count]
        real = np.array(_LEVELS[attrs["quant_type"]], np.float32)[codes]
        real *= scales.values.ravel().repeat(attrs["block_size"])[:count]
        weights = real.astype(x.dtype).reshape(attrs["N"], attrs["K"])
        return graph.op("MatMul", x, weights.T)
