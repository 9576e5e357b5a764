"""Reads ONNX from a file or from bytes, as protobuf or as text."""

import contextlib
import os
import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trtsub.errors import ModelError
from trtsub.frontend.formats import other_format

_TEXT_SUFFIXES = ".onnxtxt", ".onnxtext"


def model_file(given: str | os.PathLike[str]) -> Path:
    """A folder stands for the one ONNX file in it, or else in the folders just below it."""
    path = Path(given).expanduser()
    if not os.path.isdir(path) or other_format(path):  # noqa: PTH112
        return path
    found, nested = (
        sorted(each for each in path.glob(pattern) if each.is_file())
        for pattern in ("[!.]*.[oO][nN][nN][xX]", "*/[!.]*.[oO][nN][nN][xX]")
    )
    if len(found := found or nested) == 1:
        return found[0]
    names = ", ".join(str(each.relative_to(path)) for each in found)
    advice = f"several models. Give one of them: {names}" if found else "no .onnx file"
    raise ModelError(f"The folder '{path}' holds {advice}.")


def read_model(source: Path | bytes) -> onnx.ModelProto:
    """Parses the model's file. Its external data is not loaded."""
    if message := other_format(source):
        raise ModelError(message)
    if isinstance(source, bytes):
        return _parse(source, "The model given as bytes", is_text=False)
    try:
        data = source.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read the model '{source}': {error.strerror}.") from error
    return _parse(data, f"'{source}'", source.suffix.lower() in _TEXT_SUFFIXES)


def _parse(data: bytes, subject: str, is_text: bool) -> onnx.ModelProto:
    fault = "is not an ONNX model, is cut short, or nests too deeply"
    with contextlib.suppress(DecodeError):
        model = onnx.ModelProto.FromString(data)
        if model.HasField("graph"):
            return model
        fault = "is not an ONNX model: it holds no graph"
    if not (is_text or re.search(rb"<[^>]*\b(ir_version|opset_import)\s*:", data[:4096])):
        raise ModelError(f"{subject} {fault}.")
    try:
        return onnx.parser.parse_model(data.decode("utf-8-sig"))
    except UnicodeError as error:
        raise ModelError(f"{subject} is not UTF-8, as ONNX text must be.") from error
    # A number that is out of range comes as one of Python's own errors.
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        said = error.args[0]
        text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
        raise ModelError(f"{subject} is not valid ONNX text: {' '.join(text.split())}") from error
