"""Puts the drop-in session in the place of ONNX Runtime's, for `install` and for `exec`."""

import logging
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from trtsub.dropin.binding import IOBinding
from trtsub.dropin.exec.folder import read_options
from trtsub.dropin.session import InferenceSession
from trtsub.dropin.settings import Settings, unusable_options

_log = logging.getLogger("trtsub")


def install(**options: Any) -> None:
    """Puts trtsub's session, with these options, in the place of `onnxruntime.InferenceSession`.

    A module that has imported that name already keeps ONNX Runtime's.
    """
    _put_in_place(Settings.read(options).as_options())


def install_from(folder: Path) -> None:
    """Each process under `trtsub exec` calls it on importing ONNX Runtime."""
    _put_in_place(read_options(folder))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("trtsub: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False


class _InPlaceOfTheOriginal(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """A session that was opened in another way is still an `onnxruntime.InferenceSession`."""
        is_installed = InferenceSession in cls.__bases__
        return (
            isinstance(instance, Original) if is_installed else super().__instancecheck__(instance)
        )


def _put_in_place(checked_options: dict[str, Any]) -> None:
    class Installed(InferenceSession, metaclass=_InPlaceOfTheOriginal):
        def __init__(self, *arguments: Any, **given: Any) -> None:
            # ONNX Runtime ignores them, so programs that work have such slips as `provider=`.
            for name in unusable_options(given, checked_options):
                _log.warning("InferenceSession ignores '%s', as ONNX Runtime's does.", name)
                del given[name]
            super().__init__(*arguments, **checked_options | given)

    Installed.__name__ = Installed.__qualname__ = "InferenceSession"
    # Some libraries make a binding by its class, and not by `io_binding`.
    onnxruntime.InferenceSession, onnxruntime.IOBinding = Installed, IOBinding
