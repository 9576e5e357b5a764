"""Reads which kernels a plan launches, from what TensorRT says of its layers."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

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


def from_log(messages: Collection[str]) -> Kernels | None:
    """TensorRT-RTX cannot inspect a plan without a GPU, but logs the same as it builds."""
    tables, scratch = ([m for m in messages if m.startswith(start)] for start in LOGGED)
    if not (tables and scratch):
        return None
    lines = re.split(_NEXT_LAYER, tables[-1].rpartition("\nI/O Tensors:")[0] or tables[-1])[1:]
    # Each profile logs its own scratch memory, and one table holds the layers of them all.
    launches: list[list[Kernel]] = [[] for _ in scratch]
    for profile, layer in _with_profiles(filter(None, map(_LAYER.match, lines)), len(scratch)):
        if layer[2] not in _NOT_LAUNCHED:
            types = re.findall(r"Datatype: ([^,}]+)", layer[3])
            launches[profile].append(_kernel(layer[1], layer[2], types, layer[5]))
    first, *later = (
        Kernels(tuple(own), int(re.findall(r"\d+", message)[0]))
        for own, message in zip(launches, scratch, strict=True)
    )
    return replace(first, later_profiles=tuple(later))


def _with_profiles(
    layers: Iterable[re.Match[str]], count: int
) -> Iterator[tuple[int, re.Match[str]]]:
    """After the first profile, the network's own names end in "[profile N]". A fused region's
    inner layers may show none of those names, so they go by the rest of their region."""
    profile = 0
    for _, group in groupby(layers, lambda layer: re.findall(r"_myl(\d+)_\d+$", layer[1]) or layer):
        region = list(group)
        marks = (int(n) for layer in region for n in re.findall(r" \[profile (\d+)\]", layer[0]))
        profile = next((mark for mark in marks if mark < count), profile)
        yield from ((profile, layer) for layer in region)


def from_inspector(trt: Any, engine: Any) -> Kernels:
    told = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    launches = (
        _kernel(
            layer["Name"],
            layer["LayerType"],
            (each.get("Datatype") or each.get("Format/Datatype", "") for each in layer["Inputs"]),
            layer.get("Metadata", ""),
        )
        # It does not escape the control character between a layer's ONNX names.
        for layer in json.loads(told, strict=False)["Layers"]
        if layer["LayerType"] not in _NOT_LAUNCHED
    )
    return Kernels(tuple(launches), engine.device_memory_size_v2)


def _kernel(name: str, layer_type: str, input_types: Iterable[str], metadata: str) -> Kernel:
    precisions = [
        label
        for text in input_types
        for words, label in _PRECISIONS.items()
        if re.search(rf"\b(?:{words})\b", text)
    ]
    kind = _kind(name, layer_type)
    if kind == "attention":
        # Its mask may be wider than its operands.
        precisions.sort(key="fp32".__eq__)
    nodes = _NODE.findall(metadata)
    return Kernel(name, kind, next(iter(precisions), None), tuple(dict.fromkeys(nodes)))


def _kind(name: str, layer_type: str) -> str:
    if name.startswith("_gemm_mha"):
        return "attention"
    # Such a kernel is named after the ops that it fuses.
    fused = name if layer_type == "runtime_fusion" else ""
    if re.search("(?i)gemm|MatrixMultiply", layer_type) or "Fc" in fused:
        return "gemm"
    if re.search("(?i)convolution|correlation", layer_type) or re.search("Corr|Deco", fused):
        return "convolution"
    return layer_type
