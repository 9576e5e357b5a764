"""Recognizes the model files that are not ONNX, and says how to get ONNX. It loads none of them."""

import contextlib
import io
import re
import zipfile
from pathlib import Path

_ORT = (
    "in ONNX Runtime's .ort format, which cannot be turned back into ONNX. "
    "Give the .onnx file that it was converted from."
)
_EXPORT = "Load the model in PyTorch, and export it with torch.onnx.export."
_PYTORCH = f"a PyTorch file, not ONNX. {_EXPORT}"
_PICKLE = f"a Python pickle, such as PyTorch saves, not ONNX. {_EXPORT}"
_SAFETENSORS = f"a safetensors file, which holds weights and no graph. {_EXPORT}"
_PLAN = (
    "a TensorRT plan, which cannot be turned back into ONNX. "
    "Compile the .onnx file that it was built from."
)
_CONVERT = (
    "paddle2onnx, in an environment of its own: paddle2onnx --model_dir FOLDER --model_filename "
    "NAME.json (or NAME.pdmodel) --params_filename NAME.pdiparams --save_file model.onnx "
    "--opset_version 17 --optimize_tool None"
)
_PADDLE = f"a Paddle model, not ONNX. Convert it with {_CONVERT}"
_PADDLE_WEIGHTS = (
    "a Paddle checkpoint, which holds weights and no graph. "
    f"Save the model with paddle.jit.save, and convert that with {_CONVERT}"
)

_HEAD_BYTES = 256
_BY_MAGIC = {
    rb"..\0\0ORTM": _ORT,
    rb"[fpv]trt\0": _PLAN,
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _PYTORCH,
    rb'....\0\0\0\0\{\s*["}]': _SAFETENSORS,
    rb'(\xef\xbb\xbf)?\s*\{.*"magic"\s*:\s*"pir"': _PADDLE,
}
# These have no magic number, or one that a tool's own header may hide.
_BY_SUFFIX = {
    ".pdmodel": _PADDLE,
    ".pdiparams": _PADDLE,
    ".pdparams": _PADDLE_WEIGHTS,
    ".engine": _PLAN,
}
_IN_A_PYTORCH_ZIP = "data.pkl", "archive_format", "serialized_exported_program.json"
# The tag of ir_version.
_ONNX_START = b"\x08"


def other_format(source: Path | bytes) -> str:
    """A message that says what the file, folder or bytes are. Empty if they may be ONNX."""
    with contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if isinstance(source, bytes):
            kind = _of_file(io.BytesIO(source), "")
            return kind and f"The model given as bytes is {kind}"
        kind = ""
        if source.is_dir():
            kind = _of_folder(source)
        # To look into a pipe would use it up.
        elif source.is_file():
            with source.open("rb") as file:
                kind = _of_file(file, source.suffix.lower())
        return kind and f"'{source}' is {kind}"
    return ""


def _of_folder(folder: Path) -> str:
    names = (path.name.lower() for path in folder.iterdir())
    is_paddle = any(name.endswith((".pdmodel", ".pdiparams", "__model__")) for name in names)
    return _PADDLE if is_paddle else ""


def _of_file(file: io.BufferedIOBase, suffix: str) -> str:
    head = file.read(_HEAD_BYTES)
    for magic, kind in _BY_MAGIC.items():
        if re.match(magic, head, re.DOTALL):
            return kind
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(file) as archive:
            members = (name.rpartition("/")[2] for name in archive.namelist())
            return _PYTORCH if any(name in _IN_A_PYTORCH_ZIP for name in members) else ""
    if suffix in _BY_SUFFIX and not head.startswith(_ONNX_START):
        return _BY_SUFFIX[suffix]
    return _PICKLE if re.match(rb"\x80[\x02-\x05]", head) else ""
