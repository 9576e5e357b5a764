"""Converters rewrite ONNX that a backend refuses into ONNX that it takes."""

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Rewrite, optional

__all__ = ["Converter", "Decline", "Rewrite", "optional"]
