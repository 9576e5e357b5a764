"""Keeps large tensors in files, so that every stage handles small protos."""

import hashlib
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from trtsub.errors import ModelError
from trtsub.ir.tensors import SMALL, dtype_name
from trtsub.values import Array

WEIGHTS_FILE = "weights.bin"
# What converters make lands here first, because most attempts are thrown away.
DRAFTS_FILE = "drafts.bin"

_ALIGNMENT = 64
_HOLLOW_BYTES = 1 << 20
_CHUNK = 16 << 20


class Weights:
    """The external data of the models in one working folder.

    A `hollow` store leaves a hole in place of each large tensor, which reads as zeros.
    """

    def __init__(self, folder: Path, *, hollow: bool = False) -> None:
        self.folder = folder
        self.hollow = hollow
        # The tensors whose values decide what a backend takes, which are never left out.
        self.solid: set[str] = set()
        self._offsets: dict[tuple[str, str], int] = {}
        self._digests: dict[tuple[str, int], str] = {}

    def store(
        self, tensor: onnx.TensorProto, model_path: Path | None = None, file: str = WEIGHTS_FILE
    ) -> onnx.TensorProto:
        """A copy of `tensor` whose data is in this store, or inline if it is small."""
        stored = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        inline = math.prod(tensor.dims) <= SMALL or tensor.data_type == onnx.TensorProto.STRING
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model_path or self.folder / file)
        elif inline:
            _decode(tensor)
            stored.CopyFrom(tensor)
            return stored
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            data = np.frombuffer(numpy_helper.from_array(_decode(tensor)).raw_data, np.uint8)
        if data.size != byte_count(tensor):
            raise ModelError(
                f"Weight '{tensor.name}' holds {data.size} bytes, "
                f"but its shape and type need {byte_count(tensor)}."
            )
        if inline:
            stored.raw_data = data.tobytes()
            return stored
        stored.data_location = onnx.TensorProto.EXTERNAL
        where = {
            "location": file,
            "offset": self._append(file, data, tensor.name),
            "length": data.size,
        }
        for key, value in where.items():
            stored.external_data.add(key=key, value=str(value))
        return stored

    def draft(self, name: str, array: Array) -> onnx.TensorProto:
        return self.store(numpy_helper.from_array(array, name), file=DRAFTS_FILE)

    def array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = _external_bytes(tensor, self.folder / WEIGHTS_FILE)
        dtype = np.dtype(dtype_name(tensor.data_type))
        if data.size == math.prod(tensor.dims) * dtype.itemsize:
            return np.asarray(data).view(dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(
            data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()
        )
        return numpy_helper.to_array(packed)

    def digest_of_model(self, model: onnx.ModelProto) -> str:
        """A weight that this store wrote counts by its bytes, and not by where they lie."""
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        for tensor in copy.graph.initializer:
            where = _whereabouts(tensor)
            if where and (digest := self._digests.get((where["location"], int(where["offset"])))):
                tensor.doc_string = digest
                del tensor.external_data[:]
        return hashlib.sha256(copy.SerializeToString()).hexdigest()

    def _append(self, file: str, data: Array, name: str) -> int:
        path = self.folder / file
        offset = -(-path.stat().st_size // _ALIGNMENT) * _ALIGNMENT if path.exists() else 0
        hole = (
            self.hollow
            and data.size > _HOLLOW_BYTES
            and file == WEIGHTS_FILE
            and name not in self.solid
        )
        digest = f"hole at {offset}" if hole else hashlib.sha256(data.data).hexdigest()
        if (file, digest) not in self._offsets:
            with path.open("ab") as out:
                out.truncate(offset + data.size if hole else offset)
                for start in range(0, 0 if hole else data.size, _CHUNK):
                    out.write(data[start : start + _CHUNK].data)
            self._offsets[file, digest] = offset
            self._digests[file, offset] = digest
        return self._offsets[file, digest]


def is_draft(tensor: onnx.TensorProto) -> bool:
    return _whereabouts(tensor).get("location") == DRAFTS_FILE


def _whereabouts(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _decode(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"Weight '{tensor.name}' is damaged: {error}") from error


def byte_count(tensor: onnx.TensorProto) -> int:
    name = dtype_name(tensor.data_type)
    packed = (bits for bits in (2, 4, 6) if name.removeprefix("u").split("_")[0] in _PACKED[bits])
    return -(-math.prod(tensor.dims) * next(packed, np.dtype(name).itemsize * 8) // 8)


_PACKED = {2: ("int2",), 4: ("int4", "float4"), 6: ("float6",)}


def _external_bytes(tensor: onnx.TensorProto, model_path: Path) -> Array:
    where = _whereabouts(tensor)
    location = where.get("location", "")
    path = (model_path.parent / location).resolve()
    # A download cache links both the model and its data into one folder of blobs.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    about = f"Weight '{tensor.name}' has its external data in '{location}', which"
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{about} is outside the model's folder.")
    if not path.is_file():
        raise ModelError(f"{about} is missing. Put that file beside the model.")
    try:
        offset, length = int(where.get("offset", 0)), int(where.get("length", byte_count(tensor)))
        if length == 0:
            return np.empty(0, np.uint8)
        return np.memmap(path, np.uint8, "r", offset, length)
    except (ValueError, OverflowError, OSError) as error:
        raise ModelError(f"{about} is cut short or unreadable ({error}).") from error
