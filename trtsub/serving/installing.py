"""`trtsub.install`."""

import logging
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as original

from trtsub.serving.replaced_weights import watch_session_options
from trtsub.serving.session import InferenceSession
from trtsub.serving.settings import Settings, unknown_options

_log = logging.getLogger("trtsub")


def install(**options: Any) -> None:
    """Puts trtsub's session, with these options, in the place of `onnxruntime.InferenceSession`.

    A module that has imported that name already keeps ONNX Runtime's.
    """
    put_in_place(InferenceSession, options)


def put_in_place(session: type[InferenceSession], options: dict[str, Any]) -> None:
    wait = options.pop("wait", False)
    options = dict(Settings.read(options, wait, threads=0).of_compile) | {
        name: each for name, each in options.items() if name != "samples"
    }

    class Installed(session):  # type: ignore[valid-type, misc]
        def __init__(self, *arguments: Any, **given: Any) -> None:
            # ONNX Runtime ignores them, so programs that work have such slips as `provider=`.
            for name in unknown_options(given):
                _log.warning("InferenceSession ignores '%s', as ONNX Runtime's does.", name)
                del given[name]
            super().__init__(*arguments, **{"wait": wait} | options | given)

    watch_session_options()
    Installed.__name__ = Installed.__qualname__ = "InferenceSession"
    onnxruntime.InferenceSession, onnxruntime.IOBinding = Installed, _Binding


class _Binding(original.IOBinding):  # type: ignore[misc]
    """Some libraries make a binding by its class, and not by `io_binding`."""

    def __new__(cls, session: Any) -> Any:
        is_ours = isinstance(session, InferenceSession)
        return session.io_binding() if is_ours else super().__new__(cls)
