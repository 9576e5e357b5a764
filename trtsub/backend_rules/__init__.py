"""Each backend's own tellers, converters and tuning rewrites.

They are apart from `backends`, because the runtime loads that, and must not load the compiler.
"""

from collections.abc import Callable

from trtsub.backend_rules import openvino, tensorrt
from trtsub.backend_rules.base import Rules
from trtsub.backends.openvino import OpenVino
from trtsub.backends.protocol import Backend, BuildSettings, Identity
from trtsub.backends.tensorrt import TensorRT

__all__ = ["Rules", "rules_for"]

_RULES: dict[type, Callable[[BuildSettings, Identity, Callable[[str], bool]], Rules]] = {
    OpenVino: openvino.rules,
    TensorRT: tensorrt.rules,
}


def rules_for(
    backend: Backend, settings: BuildSettings, identity: Identity, supports: Callable[[str], bool]
) -> Rules:
    """`supports` tells whether the backend's parser has an op."""
    return _RULES[type(backend)](settings, identity, supports)
