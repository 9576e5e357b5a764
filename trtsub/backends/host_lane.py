"""The lane of a backend that has no device."""

from collections.abc import Collection, Mapping
from typing import Any

from trtsub.errors import RequestError
from trtsub.values import Value


class HostLane:
    """All of a Lane but `runner`, for engines that work on host memory and finish in `launch`."""

    def to_host(self, value: Value) -> Value:
        return value

    def take(self, name: str, foreign: Value) -> Value:
        raise RequestError(f"'{name}' is to be on the GPU, which this session does not use.")

    def give(self, name: str, value: Value) -> Value:
        return self.take(name, value)

    def admit(self, name: str, value: Value) -> Value:
        return self.take(name, value)

    def store(self, size: int) -> None:
        """A NumPy array needs no buffer to be kept in."""

    def put(self, name: str, value: Value, output_buffer: Any) -> Value:
        return self.take(name, value) if output_buffer else value

    def expect(self, on_host: Collection[str], output_buffers: Mapping[str, Any]) -> None:
        """Every output is on the host."""

    def is_on_host(self, value: Value) -> bool:
        return True

    def synchronize(self) -> None:
        """There is no device to wait for."""

    def wait(self) -> None:
        """Nothing is ever under way."""

    def close(self) -> None:
        """Python frees what it holds."""

    def __enter__(self) -> None:
        """There is no device to select."""

    def __exit__(self, *error: object) -> None:
        """There is no device to leave."""
