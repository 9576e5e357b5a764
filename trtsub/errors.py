"""The errors that trtsub raises on purpose, and the wording that they share."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every trtsub error. Its message names the cause."""


class ModelError(Error):
    """The model cannot be read, or is not valid ONNX."""


class OptionError(Error, ValueError):
    """An option is unknown, malformed, or at odds with the model."""


class CompileError(Error):
    """The compile could not deliver what was asked of it."""


class DeviceFullError(CompileError):
    """The device had too little free memory. The same compile may succeed later."""


class BundleError(Error):
    """A bundle is missing, damaged, or cannot be written."""


class RequestError(Error, ValueError):
    """A request does not fit the model."""


class EngineError(Error):
    """An engine cannot be loaded, or cannot serve a request."""


class FallbackWarning(UserWarning):
    """Engines cannot run here, so their segments run on the CPU."""


def listing(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    shown = ", ".join(names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a mistyped one, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).strip().casefold(), by_folded, n=1)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def choose(option: str, value: object, choices: Iterable[str]) -> str:
    """The choice that a user typed, whatever its letter case or surrounding spaces."""
    choices = list(choices)
    typed = str(value).strip().lower()
    if typed not in choices:
        raise OptionError(f"Unknown {option} '{value}'. Choose from: {', '.join(choices)}.")
    return typed


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
