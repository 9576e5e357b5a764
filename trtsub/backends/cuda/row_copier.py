"""Copies rows of real numbers on the GPU, to another pitch and another type.

A model has its caches packed and in its own type, while an engine keeps them spaced out and often
in fp16. CUDA's copies cannot convert, so this is a kernel, which the driver compiles from its PTX.
"""

import contextlib
import ctypes
import itertools
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.cuda_driver import call_driver
from trtsub.backends.cuda.stream import Stream
from trtsub.errors import EngineError

_TYPES = np.dtype(np.float16), np.dtype(np.float32)
_THREADS = 256
# Each thread copies one value.
_KERNEL = """
.visible .entry copy_{read}_to_{written}(
    .param .u64 target, .param .u64 target_pitch, .param .u64 source, .param .u64 source_pitch,
    .param .u64 width, .param .u64 count)
{{
    .reg .u32 %block, %threads, %thread;
    .reg .u64 %index, %given, %row, %column, %offset, %address;
    .reg .pred %is_past;
    .reg .b{read} %in;
    .reg .b{written} %out, %zero;
    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, %threads, %index;
    ld.param.u64 %given, [count];
    setp.ge.u64 %is_past, %index, %given;
    @%is_past ret;
    ld.param.u64 %given, [width];
    div.u64 %row, %index, %given;
    rem.u64 %column, %index, %given;
    ld.param.u64 %given, [source_pitch];
    mad.lo.u64 %offset, %row, %given, %column;
    ld.param.u64 %given, [source];
    mad.lo.u64 %address, %offset, {read_bytes}, %given;
    ld.b{read} %in, [%address];
    {conversion}
    ld.param.u64 %given, [target_pitch];
    mad.lo.u64 %offset, %row, %given, %column;
    ld.param.u64 %given, [target];
    mad.lo.u64 %address, %offset, {written_bytes}, %given;
    st.b{written} [%address], %out;
    ret;
}}
"""
_CONVERSIONS = {
    (16, 16): "mov.b16 %out, %in;",
    (32, 32): "mov.b32 %out, %in;",
    (16, 32): "cvt.f32.f16 %out, %in;",
    # A number that fp16 cannot hold becomes NaN, which the engine is sure to report as an overflow.
    (32, 16): "cvt.rn.f16.f32 %out, %in; sub.f16 %zero, %out, %out; add.f16 %out, %out, %zero;",
}
PTX = ".version 7.0\n.target sm_75\n.address_size 64\n" + "".join(
    _KERNEL.format(read=a, written=b, read_bytes=a // 8, written_bytes=b // 8, conversion=text)
    for (a, b), text in _CONVERSIONS.items()
)


class Rows(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    # The number of values from the start of one row to the start of the next.
    pitch: int


class RowCopier:
    """Its copies wait in the stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._module = stream, None
        self._kernels: dict[tuple[int, int], Any] = {}

    def takes(self, *dtypes: np.dtype[Any]) -> bool:
        return all(each in _TYPES for each in dtypes) and self._works

    def copy(self, target: Rows, source: Rows, rows: int, width: int) -> None:
        if count := rows * width:
            kernel = self._kernels[8 * source.dtype.itemsize, 8 * target.dtype.itemsize]
            values = target.address, target.pitch, source.address, source.pitch, width, count
            grid, block = (-(-count // _THREADS), 1, 1), (_THREADS, 1, 1)
            arguments, self._stream.busy = (values, (ctypes.c_uint64,) * len(values)), True
            call_driver(
                "cuLaunchKernel", kernel, *grid, *block, 0, self._stream.handle, arguments, 0
            )

    def close(self) -> None:
        module, self._module = self._module, None
        if module is not None:
            call_driver("cuModuleUnload", module)

    @cached_property
    def _works(self) -> bool:
        """Like an engine, it proves itself first. If it fails, tensors go through the host."""
        with contextlib.suppress(EngineError):
            self._module = call_driver("cuModuleLoadData", f"{PTX}\0".encode())
            for read, written in _CONVERSIONS:
                name = f"copy_{read}_to_{written}".encode()
                self._kernels[read, written] = call_driver(
                    "cuModuleGetFunction", self._module, name
                )
            return all(itertools.starmap(self._copies_rightly, itertools.product(_TYPES, _TYPES)))
        return False

    def _copies_rightly(self, read: np.dtype[Any], written: np.dtype[Any]) -> bool:
        stream, values = self._stream, (np.arange(600).reshape(3, 200) / 7 - 9).astype(read)
        source, target = Buffer(stream.device), Buffer(stream.device)
        with contextlib.closing(source), contextlib.closing(target):
            result = DeviceTensor((3, 100), written, target.on_device(1200), target, written, True)
            given = Rows(stream.upload(values, read, source), read, 200)
            self.copy(Rows(result.address, written, 100), given, *result.shape)
            return np.array_equal(stream.read(result), values[:, :100].astype(written))
