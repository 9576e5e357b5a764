"""Small decoders in the forms that exporters write, and ONNX Runtime's plain loop over them."""

import numpy as np
import onnx
from onnx import helper

from tests.support import model, normal, reference

VOCABULARY, POSITIONS = 50, 80
_SIZES = """
    ids_shape = Shape(input_ids)  new = Gather(ids_shape, i1)
    past_shape = Shape("past.0.key")  past = Gather(past_shape, i2)  total = Add(past, new)
    positions = Range(past, total, i1)  slots = Range(i0, total, i1)
    rows = Unsqueeze(positions, l1)  causal = LessOrEqual(slots, rows)"""
_MASKS = {
    "causal": "bias = Where(causal, zero, fill)",
    "padded": """given = Cast<to = 9>(attention_mask)  wide = Unsqueeze(given, l12)
        seen = And(causal, wide)  bias = Where(seen, zero, fill)""",
    "window": """behind = Sub(rows, slots)  near = Less(behind, i4)
        seen = And(causal, near)  bias = Where(seen, zero, fill)""",
    "alibi": """behind = Sub(slots, rows)  far = Cast<to = 1>(behind)  sloped = Mul(far, slopes)
        bias = Where(causal, sloped, fill)""",
}


def _heads(name, x, weight, count):
    return f"""{name}_flat = MatMul({x}, {weight})  {name}_split = Reshape({name}_flat, by{count})
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}_split)"""


def _repeated(name, x):
    return f"""{name}_5 = Unsqueeze({x}, l2)  {name}_copies = Expand({name}_5, times)
        {name} = Reshape({name}_copies, all_heads)"""


def _attention(n, q, k, v, bias, is_guarded=False):
    guard = f"lost{n} = IsNaN(raw{n})  p{n} = Where(lost{n}, zero, raw{n})"
    return f"""kt{n} = Transpose<perm = [0, 1, 3, 2]>({k})  s{n} = MatMul({q}, kt{n})
        scaled{n} = Mul(s{n}, scale)  masked{n} = Add(scaled{n}, {bias})
        raw{n} = Softmax<axis = -1>(masked{n})  {guard if is_guarded else f"p{n} = Identity(raw{n})"}
        mixed{n} = MatMul(p{n}, {v})  back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
        joined{n} = Reshape(back{n}, flat)"""


def _weights(layers, heads, shared, depth, vocabulary, positions):
    width = heads * depth
    weights = {"table": normal(vocabulary, width), "places": normal(positions, width)}
    for n in range(layers):
        for seed, (name, count) in enumerate(
            {"q": heads, "k": shared, "v": shared, "o": heads}.items()
        ):
            weights[f"w{name}{n}"] = normal(width, count * depth, seed=4 * n + seed) / width**0.5
    return weights | {
        "head": normal(width, vocabulary, seed=1) / width**0.5,
        **{f"i{n}": np.int64(n) for n in (0, 1, 2, 4)},
        **{"l1": [1], "l2": [2], "l12": [1, 2], "flat": [0, 0, width]},
        **{f"by{count}": [0, 0, count, depth] for count in (heads, shared)},
        **{"times": [1, 1, heads // shared, 1, 1], "all_heads": [0, heads, -1, depth]},
        **{"zero": np.float32(0), "scale": np.float32(depth**-0.5)},
        "slopes": np.float32(0.5 ** np.arange(1, heads + 1)).reshape(-1, 1, 1),
    }


def _caches(word, length, layers, shared, depth):
    names = (f"{word}.{n}.{part}" for n in range(layers) for part in ("key", "value"))
    return ", ".join(f'float[batch, {shared}, {length}, {depth}] "{name}"' for name in names)


def decoder(mask="causal", fill=-np.inf, layers=2, heads=4, shared=2, depth=8, positions=POSITIONS):
    """As PyTorch exports one. With -inf for a `fill`, it guards against rows that are all mask."""
    lines = [_SIZES, _MASKS[mask], "e = Gather(table, input_ids)  at = Gather(places, positions)"]
    lines.append("x0 = Add(e, at)")
    for n in range(layers):
        lines.append(_heads(f"q{n}", f"x{n}", f"wq{n}", heads))
        for part, name in ("key", "k"), ("value", "v"):
            lines += [
                _heads(f"{name}{n}", f"x{n}", f"w{name}{n}", shared),
                f'"present.{n}.{part}" = Concat<axis = -2>("past.{n}.{part}", {name}{n})',
                _repeated(f"all_{name}{n}", f'"present.{n}.{part}"'),
            ]
        lines.append(_attention(n, f"q{n}", f"all_k{n}", f"all_v{n}", "bias", np.isinf(fill)))
        lines.append(f"o{n} = MatMul(joined{n}, wo{n})  x{n + 1} = Add(x{n}, o{n})")
    extra = "int64[batch, total] attention_mask, " * (mask == "padded")
    return model(
        f"""(int64[batch, new] input_ids, {extra}{_caches("past", "past", layers, shared, depth)})
        => (float[batch, new, {VOCABULARY}] logits, {_caches("present", "total", layers, shared, depth)})
        {{ {" ".join(lines)}  logits = MatMul(x{layers}, head) }}""",
        fill=np.float32(fill),
        **_weights(layers, heads, shared, depth, VOCABULARY, positions),
    )


def hybrid(size=VOCABULARY):
    """With the state of a recurrent layer beside its caches."""
    proto = decoder()
    proto.graph.node[-1].output[0] = "raw"
    more = onnx.parser.parse_graph(
        f"""more (float[batch, 1, {size}] "past.recurrent")
            => (float[batch, 1, {size}] "present.recurrent") {{
            sums = ReduceSum(raw, l1)  "present.recurrent" = Add("past.recurrent", sums)
            logits = Add(raw, "past.recurrent") }}"""
    )
    for part in "input", "output", "node":
        getattr(proto.graph, part).extend(getattr(more, part))
    return proto


def group_query(attributes="", sinks=False):
    """As onnxruntime-genai writes one, with a name for the size of a head."""
    angles = np.float32(np.outer(np.arange(POSITIONS), 0.3 ** np.arange(8)))
    return model(
        f"""(int64[batch, new] input_ids, int64[batch, total] attention_mask,
             {_caches("past", "past", 1, 2, "head_size")})
        => (float[batch, new, {VOCABULARY}] logits, {_caches("present", "total", 1, 2, "head_size")}) {{
            counts = ReduceSum<keepdims = 0>(attention_mask, l1)  less = Sub(counts, i1)
            lasts = Cast<to = 6>(less)  mask_shape = Shape(attention_mask)
            length = Gather(mask_shape, i1)  total = Cast<to = 6>(length)
            x = Gather(table, input_ids)  q = MatMul(x, wq0)  k = MatMul(x, wk0)  v = MatMul(x, wv0)
            y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {attributes}>
                (q, k, v, "past.0.key", "past.0.value", lasts, total, cos, sin{", , , sinks" * sinks})
            logits = MatMul(y, head) }}""",
        cos=np.cos(angles),
        sin=np.sin(angles),
        sinks=normal(4),
        **_weights(1, 4, 2, 16, VOCABULARY, POSITIONS),
    )


def merged(states="encoder_states"):
    """An encoder-decoder as Optimum merges it: an If chooses between the first step and the rest."""
    ports = [f"float[batch, 4, any, 8] {name}" for name in ("k", "v", "ck", "cv")]

    def branch(has_past):
        lines = [_SIZES if has_past else _SIZES.replace("Gather(past_shape, i2)", "Identity(i0)")]
        lines += [_MASKS["causal"], "e = Gather(table, input_ids)  at = Gather(places, positions)"]
        lines += ["x = Add(e, at)", _heads("q", "x", "wq0", 4)]
        for part, name in ("key", "k"), ("value", "v"):
            if has_past:
                lines.append(_heads(f"new_{name}", "x", f"w{name}0", 4))
                lines.append(f'{name} = Concat<axis = 2>("past.0.{part}", new_{name})')
                lines.append(f"c{name} = Identity(nothing)")
            else:
                lines.append(_heads(name, "x", f"w{name}0", 4))
                lines.append(_heads(f"c{name}", states, f"w{name}1", 4))
        cross = ('"past.encoder.key"', '"past.encoder.value"') if has_past else ("ck", "cv")
        lines += [_attention(0, "q", "k", "v", "bias"), _heads("cq", "joined0", "wq1", 4)]
        lines += [_attention(1, "cq", *cross, "zero"), "y = MatMul(joined1, head)"]
        text = " ".join(lines).replace('past_shape = Shape("past.0.key")', "", not has_past)
        results = ", ".join([f"float[batch, new, {VOCABULARY}] y", *ports])
        return onnx.parser.parse_graph(f"branch () => ({results}) {{ {text} }}")

    cross = 'float[batch, 4, source, 8] "{0}.encoder.key", float[batch, 4, source, 8] "{0}.encoder.value"'
    proto = model(
        f"""(int64[batch, new] input_ids, float[batch, source, 32] {states},
             {_caches("past", "past", 1, 4, 8)}, {cross.format("past")}, bool[1] use_cache_branch)
        => (float[batch, new, {VOCABULARY}] logits, {_caches("present", "total", 1, 4, 8)},
            {cross.format("present").replace("source", "any")}) {{ }}""",
        fill=np.float32(-np.inf),
        nothing=np.zeros((0, 4, 1, 8), np.float32),
        **_weights(2, 4, 4, 8, VOCABULARY, POSITIONS),
    )
    outputs = [each.name for each in proto.graph.output]
    branches = {"then_branch": branch(True), "else_branch": branch(False)}
    proto.graph.node.append(
        helper.make_node("If", ["use_cache_branch"], outputs, "choice", **branches)
    )
    return proto


def tokens(batch, count, seed=0):
    return np.random.default_rng([seed, batch, count]).integers(0, VOCABULARY, (batch, count))


class PlainLoop:
    """What a sequence should give: ONNX Runtime, with the cache passed from step to step."""

    def __init__(self, proto, batch=1):
        self.proto, self.inputs = proto, [each.name for each in proto.graph.input]
        shapes = {each.name: each.type.tensor_type.shape.dim for each in proto.graph.input}
        self.cache = {
            name: np.zeros((batch, dims[1].dim_value, 0, dims[3].dim_value or 16), np.float32)
            for name, dims in shapes.items()
            if name.startswith("past.")
        }

    @property
    def length(self):
        return self.cache["past.0.key"].shape[2]

    def feed(self, ids, padding=0):
        """The request without its cache. The first row starts with that many padded tokens."""
        mask = np.ones((len(ids), self.length + ids.shape[1]), np.int64)
        mask[0, :padding] = 0
        return {"input_ids": ids} | (
            {"attention_mask": mask} if "attention_mask" in self.inputs else {}
        )

    def run(self, feed):
        switch = {"use_cache_branch": np.array([self.length > 0])}
        switch = {name: value for name, value in switch.items() if name in self.inputs}
        logits, *presents = reference(self.proto, self.cache | switch | feed)
        self.cache |= {
            name: each for name, each in zip(self.cache, presents, strict=True) if each.size
        }
        return logits
