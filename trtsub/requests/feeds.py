"""Checks requests against a model's inputs, and makes up plain ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from trtsub.backends.cuda.device_arrays import ForeignTensor, is_on_gpu
from trtsub.backends.host_lane import HostLane
from trtsub.errors import OptionError, RequestError, listing, suggestion
from trtsub.values import Value


class Port(BaseModel):
    """An input or output of the model, with the fields of ONNX Runtime's NodeArg."""

    model_config = ConfigDict(frozen=True)

    name: str
    type: str
    # A NumPy name, or "sequence", "optional" or "map".
    dtype: str
    shape: list[int | str | None] | None


CONTAINERS = ("sequence", "optional", "map", "sparse_tensor")
# The `type` of a port whose arrays are widened as they come in, and rounded as they go out.
BFLOAT16 = "tensor(bfloat16)"
_NO_DEVICE = HostLane()


class Signature:
    def __init__(
        self,
        inputs: Sequence[Port],
        defaults: Sequence[Port] = (),
        admit: Callable[[str, Any], Any] = _NO_DEVICE.admit,
    ) -> None:
        """`admit` takes in a tensor that is on the GPU."""
        self._admit = admit
        if any(port.dtype not in (*np.sctypeDict, *CONTAINERS) for port in (*inputs, *defaults)):
            # It registers bfloat16 and its kin with NumPy. That takes a second, so only at need.
            import ml_dtypes  # noqa: F401
        self.input_names = [port.name for port in inputs]
        self._required = {port.name for port in inputs if port.dtype != "optional"}
        self._ports = {port.name: port for port in (*inputs, *defaults)}
        # The dtype and shape last accepted for each input, which most requests repeat.
        self._accepted: dict[str, tuple[Any, tuple[int, ...]]] = {}

    def check(self, feed: Mapping[str, Value], state: Mapping[str, Value] = {}) -> dict[str, Any]:
        """The feed, with each list turned into an array, on top of a sequence's state."""
        if not isinstance(feed, Mapping):
            raise RequestError(f"A request maps input names to arrays; got {type(feed).__name__}.")
        checked = {}
        for name, value in feed.items():
            if type(value) is np.ndarray and self._accepted.get(name) == (value.dtype, value.shape):
                checked[name] = value
            else:
                checked[name] = self._check_input(name, value)
        for name in state.keys() - checked.keys() if state else ():
            checked[name] = value = state[name]
            # A container has no shape, and neither has a cache that an engine keeps.
            if hasattr(value, "shape") and (shape := self._ports[name].shape) is not None:
                _check_shape(name, value.shape, shape)
        if not self._required <= checked.keys():
            missing = (f"'{n}'" for n in self._ports if n in self._required and n not in checked)
            raise RequestError(f"The request lacks input {listing(missing)}.")
        return checked

    def _check_input(self, name: str, value: Value) -> Value:
        port = self._ports.get(name)
        if port is None:
            raise RequestError(
                f"The model has no input '{name}'.{suggestion(name, self._ports)} "
                f"Its inputs are: {listing(self._ports)}."
            )
        if port.dtype in CONTAINERS:
            return value
        try:
            if is_on_gpu(value):
                value = self._admit(name, value)
            elif type(value) is not ForeignTensor:
                value = np.asarray(value, None if hasattr(value, "dtype") else port.dtype)
        except RequestError:
            raise
        except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
            raise RequestError(
                f"Input '{name}' is no usable array of {port.dtype}: {error}"
            ) from error
        if port.type == BFLOAT16 and type(value) is np.ndarray and value.dtype.name == "bfloat16":
            value = value.astype(port.dtype)
        if value.dtype != port.dtype and not (port.dtype == "object" and value.dtype.kind in "SU"):
            raise RequestError(f"Input '{name}' has dtype {value.dtype}, and must be {port.dtype}.")
        if port.shape is not None:
            _check_shape(name, value.shape, port.shape)
        self._accepted[name] = value.dtype, value.shape
        return value


def _check_shape(name: str, shape: tuple[int, ...], declared: Sequence[Any]) -> None:
    if len(shape) == len(declared) and all(
        want == got or not isinstance(want, int) for want, got in zip(declared, shape, strict=True)
    ):
        return
    expected = "[" + ", ".join("?" if size is None else str(size) for size in declared) + "]"
    if len(shape) != len(declared):
        raise RequestError(
            f"Input '{name}' has rank {len(shape)}, and must have rank {len(declared)}: {expected}."
        )
    raise RequestError(f"Input '{name}' has shape {list(shape)}, and must have {expected}.")


def made_up(ports: Iterable[Port], opt: Mapping[tuple[str, str], Sequence[Any]]) -> dict[str, Any]:
    """Floats are uniform from 0 to 1. Integers are ones, which are valid as most things."""
    generator = np.random.default_rng(0)
    feed = {}
    for port in ports:
        if port.dtype in (*CONTAINERS, "object"):
            raise OptionError(f"Input '{port.name}' is a {port.type}, so it needs real inputs.")
        shape = [
            size if isinstance(size, int) else 1
            for size in opt.get((port.name, "shape"), port.shape or ())
        ]
        values = generator.random(shape) if "float" in port.dtype else np.ones(shape)
        feed[port.name] = np.array(opt.get((port.name, "values"), values), port.dtype).reshape(
            shape
        )
    return feed
