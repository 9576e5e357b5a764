"""The backends, by name."""

from trtsub.backends.openvino import OPENVINO
from trtsub.backends.protocol import Backend
from trtsub.backends.tensorrt import RTX, STANDARD

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (STANDARD, RTX, OPENVINO)}
# What backend="auto" tries, in order.
AUTOMATIC: tuple[Backend, ...] = (STANDARD, RTX)
