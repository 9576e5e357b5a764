"""The blocks of ConvNeXt and YOLO, as their exporters write them."""

import numpy as np

from tests.support import model, normal

_SPELLED_GELU = """half = Div(biased, root)  erf = Erf(half)  plus = Add(erf, one)
    gated = Mul(biased, plus)  gelu = Mul(gated, point5)"""


def convnext(channels=96, side=56, is_spelled=False):
    wide, shape = 4 * channels, f"float[N,{channels},{side},{side}]"
    return model(
        f"""({shape} x) => ({shape} y) {{
            mixed = Conv<group = {channels}, pads = [3, 3, 3, 3]>(x, depthwise)
            last = Transpose<perm = [0, 2, 3, 1]>(mixed)
            normed = LayerNormalization(last, gain, shift)
            up = MatMul(normed, w1)  biased = Add(b1, up)
            {_SPELLED_GELU if is_spelled else "gelu = Gelu(biased)"}
            down = MatMul(gelu, w2)  shifted = Add(down, b2)  scaled = Mul(gamma, shifted)
            first = Transpose<perm = [0, 3, 1, 2]>(scaled)  y = Add(x, first) }}""",
        opset=20,
        depthwise=normal(channels, 1, 7, 7) / 7,
        gain=1 + normal(channels) / 9,
        shift=normal(channels, seed=1) / 9,
        w1=normal(channels, wide) / channels**0.5,
        b1=normal(wide) / 9,
        w2=normal(wide, channels) / wide**0.5,
        b2=normal(channels, seed=2) / 9,
        gamma=normal(channels, seed=3),
        **{n: np.float32(v) for n, v in {"root": 2**0.5, "one": 1, "point5": 0.5}.items()},
    )


def yolo(channels=128, side=80):
    half, shape = channels // 2, f"float[1,{channels},{side},{side}]"

    def layer(name, x, pad=0):
        return f"""{name}_c = Conv<pads = [{pad}, {pad}, {pad}, {pad}]>({x}, {name}_w, {name}_b)
            {name}_s = Sigmoid({name}_c)  {name} = Mul({name}_c, {name}_s)"""

    sizes = {"a": (channels, channels, 1), "b": (half, half, 3), "c": (half, half, 3)}
    sizes |= {"stem": (channels, channels, 1), "y": (channels, 3 * half, 1)}
    weights = {}
    for seed, (name, (made, read, kernel)) in enumerate(sizes.items()):
        weights[f"{name}_w"] = normal(made, read, kernel, kernel, seed=seed) / (kernel * read**0.5)
        weights[f"{name}_b"] = normal(made, seed=seed) / 9
    return model(
        f"""({shape} x) => ({shape} y) {{
            {layer("stem", "x")}  {layer("a", "stem")}
            kept, passed = Split<axis = 1, num_outputs = 2>(a)
            {layer("b", "passed", 1)}  {layer("c", "b", 1)}  sum = Add(passed, c)
            joined = Concat<axis = 1>(kept, passed, sum)  {layer("y", "joined")} }}""",
        **weights,
    )
