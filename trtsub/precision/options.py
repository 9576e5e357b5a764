"""The options of a compile that bear on precision."""

import re
from collections.abc import Mapping
from typing import Annotated

from trtsub.errors import choose
from trtsub.options import OptionsModel, read_by
from trtsub.options.readers import globs, words, yes_or_no
from trtsub.precision.calibration import read_observer, read_scales
from trtsub.precision.observers import Observer

PRECISIONS = "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int8+fp16", "fp8+fp16", "int4+fp16"
_SYNONYMS = {
    "float": "fp32",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8": "fp8",
}


def _read_precision(option: str, value: object) -> str:
    parts = (_SYNONYMS.get(word, word) for word in re.findall(r"[^\s+,]+", str(value).lower()))
    spelled = "+".join(sorted(parts, key=lambda part: part.endswith("16")))
    return choose(option, spelled if spelled in PRECISIONS else value, PRECISIONS)


class PrecisionOptions(OptionsModel):
    precision: Annotated[str, read_by(_read_precision)] = "fp32"
    fp32_nodes: Annotated[tuple[str, ...], read_by(globs)] = ()
    fp32_tensors: Annotated[tuple[str, ...], read_by(globs)] = ()
    white_ops: Annotated[tuple[str, ...], read_by(words)] = ()
    black_ops: Annotated[tuple[str, ...], read_by(words)] = ()
    weight_only: Annotated[bool, read_by(yes_or_no)] = False
    observer: Annotated[Observer | None, read_by(read_observer)] = None
    # The threshold of each activation, as read from the file.
    scales: Annotated[Mapping[str, float] | None, read_by(read_scales)] = None
