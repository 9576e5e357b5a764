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
    if not os.path.isdir(path):  # noqa: PTH112
        return path
    if _is_a_bundle(path):
        raise ModelError(f"'{path}' is a bundle. Give the model that it was compiled from.")
    below = (each for each in path.glob("[!.]*/") if not _is_a_bundle(each))
    found = _onnx_files_in(path) or sorted(e for folder in below for e in _onnx_files_in(folder))
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(str(each.relative_to(path)) for each in found)
        raise ModelError(f"The folder '{path}' holds several models. Give one of them: {names}.")
    raise ModelError(
        other_format(path)
        or f"The folder '{path}' holds no .onnx file, nor do those just below it. Give the file, "
        "or export the model to ONNX first."
    )


def _onnx_files_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("[!.]*.[oO][nN][nN][xX]") if each.is_file())


def _is_a_bundle(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return b'"trtsub_format"' in (folder / "manifest.json").read_bytes()
    return False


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
