"""The precision of a bundle, and the number formats that it is made of."""

import re
from enum import StrEnum

from trtsub.errors import choose

FP16_MAX = 65504.0


class NumberFormat(StrEnum):
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"
    INT4 = "int4"

    @property
    def bits(self) -> int:
        """The bits that one number takes in memory."""
        return _FACTS[self][0]

    @property
    def dtype(self) -> str:
        """The type of the tensors that hold such numbers."""
        return _FACTS[self][1]

    @property
    def tolerance(self) -> float:
        """The relative error that a bundle in this format is allowed by default."""
        return _FACTS[self][2]


_FACTS = {
    NumberFormat.FP32: (32, "float32", 1e-3),
    NumberFormat.TF32: (32, "float32", 5e-3),
    NumberFormat.FP16: (16, "float16", 1e-2),
    NumberFormat.BF16: (16, "bfloat16", 5e-2),
    NumberFormat.INT8: (8, "int8", 1e-1),
    NumberFormat.FP8: (8, "float8_e4m3fn", 1e-1),
    NumberFormat.INT4: (4, "int4", 0.5),
}


class Precision(StrEnum):
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"
    INT8_FP16 = "int8+fp16"
    FP8_FP16 = "fp8+fp16"
    INT4_FP16 = "int4+fp16"

    @property
    def formats(self) -> tuple[NumberFormat, ...]:
        """The formats that its name lists, narrowest first."""
        return tuple(map(NumberFormat, self.split("+")))

    @property
    def quantized(self) -> NumberFormat | None:
        """The format of the quantized layers, if it has any."""
        return next((each for each in self.formats if each.bits <= 8), None)

    @property
    def floats(self) -> NumberFormat:
        """The format of all that is not quantized."""
        return next((each for each in self.formats if each.bits > 8), NumberFormat.FP32)

    @property
    def tolerance(self) -> float:
        return self.formats[0].tolerance


_SYNONYMS = {
    "float": "fp32",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8": "fp8",
}


def read_precision(option: str, value: object) -> Precision:
    words = {_SYNONYMS.get(word, word) for word in re.findall(r"[^\s+,]+", str(value).lower())}
    found = next((each for each in Precision if words == {*each.formats}), None)
    return found or Precision(choose(option, value, [str(each) for each in Precision]))
