"""Finds and reads saved requests: .npz and .npy files, and ONNX's test_data_set folders."""

import logging
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.errors import OptionError, RequestError, listing
from trtsub.store.files import replacing
from trtsub.values import Value

# Arrays by their names, or by the positions of their inputs where they have none.
SavedRequest = Mapping[Any, Any]
# What numpy.savez calls the first array that it is given no name for.
_UNNAMED = "arr_0"
_INPUT_FILE, _DATA_SET = r"input_(\d+)\.pb", r"test_data_set_(\d+)"
_log = logging.getLogger("trtsub")


def requests_at(path: Path) -> list[Path]:
    """The path of each request that a file or a folder holds."""
    if not path.is_dir():
        return [path]
    # A hidden file is one that was being written, or another program's notes on a request.
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    npz, npy = ([f for f in files if f.suffix.lower() == suffix] for suffix in (".npz", ".npy"))
    data_sets = [each for each in _numbered(path, _DATA_SET).values() if each.is_dir()]
    itself = [path] if _numbered(path, _INPUT_FILE) else []
    # One kind only: an .npy file beside other requests may as well hold their labels.
    kinds = [kind for kind in (npz, itself, data_sets, npy) if kind]
    if not kinds:
        raise OptionError(
            f"The folder '{path}' holds no .npz file, .npy file, input_N.pb file or "
            "test_data_set_N folder."
        )
    if others := [each.name for kind in kinds[1:] for each in kind]:
        _log.warning("'%s' holds requests of several kinds. Left out: %s.", path, listing(others))
    return kinds[0]


def read_request(path: Path) -> SavedRequest:
    if path.is_dir():
        return _read_data_set(path)
    if re.fullmatch(r"(in|out)put_\d+\.pb", path.name.lower()):
        raise RequestError(f"'{path}' is one tensor of a test data set. Give its folder.")
    return {_UNNAMED: _read_npy(path)} if _is_npy(path) else read_npz(path)


def with_names(request: SavedRequest, inputs: Sequence[str]) -> Mapping[str, Any]:
    """`inputs` are the model's, in order, without those that have a default."""
    if not isinstance(request, Mapping):
        return request
    if _UNNAMED in request and _UNNAMED not in inputs:
        if len(request) == len(inputs) == 1:
            return {inputs[0]: request[_UNNAMED]}
        raise RequestError(
            "An array with no name works only alone, and for a model with one input. This model "
            f"takes: {listing(inputs)}. Save a request with numpy.savez(file, input_name=array)."
        )
    named = {}
    for key, value in request.items():
        if isinstance(key, int) and key >= len(inputs):
            raise RequestError(
                f"input_{key}.pb has no name, and no input has its position. "
                f"The model takes: {listing(inputs)}."
            )
        name = inputs[key] if isinstance(key, int) else key
        if name in named:
            raise RequestError(f"Input '{name}' is given twice: by its name and by its position.")
        named[name] = value
    return named


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    matches = ((re.fullmatch(pattern, path.name.lower()), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _is_npy(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(np.lib.format.MAGIC_LEN).startswith(np.lib.format.MAGIC_PREFIX)
    except OSError as error:
        raise RequestError(f"Cannot read '{path}': {error.strerror}.") from error


def _read_npy(path: Path) -> Any:
    try:
        return np.load(path)
    except (ValueError, EOFError, SyntaxError, tokenize.TokenError) as error:
        raise RequestError(f"'{path}' is not an .npy file of a plain array. ({error})") from error


def _read_data_set(folder: Path) -> SavedRequest:
    # Late, since a bundle runs without onnx.
    import onnx
    from google.protobuf.message import DecodeError

    request: dict[str | int, Any] = {}
    for position, path in _numbered(folder, _INPUT_FILE).items():
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            array = onnx.numpy_helper.to_array(tensor, str(folder))
        except OSError as error:
            raise RequestError(f"Cannot read '{path}': {error.strerror}.") from error
        except (
            DecodeError,
            ValueError,
            TypeError,
            KeyError,
            onnx.checker.ValidationError,
        ) as error:
            raise RequestError(
                f"'{path}' is damaged, or holds no tensor. Give a sequence or an optional "
                f"from Python. ({error})"
            ) from error
        if tensor.name in request:
            raise RequestError(f"Two tensors in '{folder}' are named '{tensor.name}'.")
        request[tensor.name or position] = array
    return request


def read_npz(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise RequestError(f"Cannot read '{path}': {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, ValueError, EOFError) as error:
        raise RequestError(
            f"'{path}' is not an .npz file of plain arrays, nor an .npy file. Write it with "
            f"numpy.savez(file, input_name=array). ({error})"
        ) from error


def write_npz(path: Path, arrays: Mapping[str, Value]) -> None:
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise RequestError(f"'{name}' is not a tensor, so an .npz file cannot hold it.")
    # numpy.savez would take a tensor named "file" for its own argument.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
