"""Device memory that a test owns, through either driver, on the stand-in or on a real GPU."""

import contextlib

import numpy as np

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.stream import Stream


class DeviceMemory(contextlib.AbstractContextManager):
    def __init__(self, device):
        self.device, self._stream, self._buffers = device, Stream(device), []
        with device:
            self._stream.open()

    def holding(self, array):
        """The address of a finished copy."""
        with self.device:
            address = self._stream.upload(array, array.dtype, self._buffer())
            self._stream.wait()
        return address

    def read(self, address, like):
        tensor = DeviceTensor(like.shape, like.dtype, address, self._buffer(), like.dtype, True)
        with self.device:
            return np.array(self._stream.read(tensor))

    def __exit__(self, *error):
        with self.device:
            for each in (*self._buffers, self._stream):
                each.close()

    def _buffer(self):
        self._buffers.append(Buffer(self.device))
        return self._buffers[-1]
