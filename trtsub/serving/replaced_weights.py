"""Notes the session options that replace a model's weights, which engines would not follow."""

import functools
from collections.abc import Callable
from typing import Any

from onnxruntime import SessionOptions

_MARK = "trtsub.replaces_weights"
_REPLACING = (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
)


@functools.cache
def watch_session_options() -> None:
    """ONNX Runtime has no call that tells what was added."""
    for name in _REPLACING:
        setattr(SessionOptions, name, _marking(getattr(SessionOptions, name)))


def replaces_weights(options: Any) -> bool:
    try:
        return bool(options and options.get_session_config_entry(_MARK))
    except RuntimeError:
        return False


def _marking(method: Callable[..., None]) -> Callable[..., None]:
    def marking(options: Any, *arguments: Any, **named: Any) -> None:
        method(options, *arguments, **named)
        if not replaces_weights(options):
            options.add_session_config_entry(_MARK, "1")

    return marking
