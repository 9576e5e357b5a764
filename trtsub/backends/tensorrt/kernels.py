"""Reads which kernels a plan launches, from what TensorRT says of its layers."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from trtsub.backends.protocol import Kernel, Kernels

# The messages of RTX's log that `from_log` reads.
LOGGED = "Layers:", "Total Activation Memory:"
_NOT_LAUNCHED = frozenset({"Constant", "NoOp", "shape_call", "signal", "wait"})
_PRECISIONS = {
    "BF16|BFloat16": "bf16",
    "Float|FP32": "fp32",
    "FP16|Half": "fp16",
    "FP8": "fp8",
    "INT8|Int8": "int8",
}
# A model's names may hold anything, so each field is found by the words around it.
_NEXT_LAYER = r"\nName: (?=[^\x1e\x1f]*?, LayerType: [\w ]+, Inputs: \[)"
_LAYER = re.compile(
    r"(.*?), LayerType: ([\w ]+), Inputs: (.*?), (?:Constants|Outputs): (.*)Metadata: (.*)",
    re.DOTALL,
)
# In a body, the name is followed by those of the body and of its node.
_NODE = re.compile(
    r"\[ONNX Layer: (.*?)(?: \| [^|]* \(\w+\))*\](?=[\x1e\x1f]|\[ONNX|\s*\Z)", re.DOTALL
)


class _Layer(NamedTuple):
    name: str
    type: str
    input_types: list[str]
    metadata: str
    # All that TensorRT says of it.
    text: str


def from_log(messages: Collection[str]) -> Kernels | None:
    """TensorRT-RTX cannot inspect a plan without a GPU, but logs the same as it builds."""
    tables, scratch = ([m for m in messages if m.startswith(start)] for start in LOGGED)
    if not (tables and scratch):
        return None
    lines = re.split(_NEXT_LAYER, tables[-1].rpartition("\nI/O Tensors:")[0] or tables[-1])[1:]
    layers = (
        _Layer(found[1], found[2], re.findall(r"Datatype: ([^,}]+)", found[3]), found[5], found[0])
        for found in filter(None, map(_LAYER.match, lines))
    )
    # Each profile logs its own scratch memory.
    return _by_profile(layers, [int(re.findall(r"\d+", message)[0]) for message in scratch])


def from_inspector(trt: Any, engine: Any) -> Kernels:
    told = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    layers = (
        _Layer(
            layer["Name"],
            layer["LayerType"],
            [each.get("Datatype") or each.get("Format/Datatype", "") for each in layer["Inputs"]],
            layer.get("Metadata", ""),
            str(layer),
        )
        # It does not escape the control character between a layer's ONNX names.
        for layer in json.loads(told, strict=False)["Layers"]
    )
    profiles = range(engine.num_optimization_profiles)
    return _by_profile(layers, [engine.get_device_memory_size_for_profile_v2(n) for n in profiles])


def _by_profile(layers: Iterable[_Layer], scratch_bytes: Sequence[int]) -> Kernels:
    """TensorRT lists the layers of all profiles together.

    After the first profile, the network's own names end in "[profile N]". A fused region's inner
    layers may show none of those names, so they go by the rest of their region.
    """
    launches: list[list[Kernel]] = [[] for _ in scratch_bytes]
    profile = 0
    for _, group in groupby(layers, lambda each: re.findall(r"_myl(\d+)_\d+$", each.name) or each):
        region = list(group)
        marks = (int(n) for each in region for n in re.findall(r" \[profile (\d+)\]", each.text))
        profile = next((mark for mark in marks if mark < len(launches)), profile)
        launches[profile] += (_kernel(each) for each in region if each.type not in _NOT_LAUNCHED)
    first, *later = map(Kernels, map(tuple, launches), scratch_bytes)
    return replace(first, later_profiles=tuple(later))


def _kernel(layer: _Layer) -> Kernel:
    precisions = [
        label
        for text in layer.input_types
        for words, label in _PRECISIONS.items()
        if re.search(rf"\b(?:{words})\b", text)
    ]
    kind = _kind(layer.name, layer.type)
    constants = layer.text.partition(", Constants: [")[2].partition(", Outputs: [")[0]
    weights = re.search(r"Dimensions: \[[^]]*,[^}]*?Datatype: (Half|BFloat16)", constants)
    if kind == "attention" or (kind == "gemm" and weights):
        # Its mask, or a shortcut that it adds, may be wider than its operands.
        precisions.sort(key="fp32".__eq__)
    nodes = _NODE.findall(layer.metadata)
    return Kernel(layer.name, kind, next(iter(precisions), None), tuple(dict.fromkeys(nodes)))


def _kind(name: str, layer_type: str) -> str:
    # The second is for a single query, as in a decoder's step.
    if name.startswith(("_gemm_mha", "_gemv_mha")):
        return "attention"
    # Such a kernel is named after the ops that it fuses.
    fused = name if layer_type == "runtime_fusion" else ""
    if re.search("(?i)gemm|MatrixMultiply", layer_type) or "Fc" in fused:
        return "gemm"
    if re.search("(?i)convolution|correlation", layer_type) or re.search("Corr|Deco", fused):
        return "convolution"
    return layer_type
