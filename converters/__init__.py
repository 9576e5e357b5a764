"""Converters rewrite ONNX that a backend refuses into ONNX that it takes."""

from trtsub.converters.base import Converter, Decline
from trtsub.converters.surgery import Rewrite

__all__ = ["Converter", "Decline", "Rewrite"]
