"""The process that compiles for a session. Its order arrives on standard input."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
from typing import Any, BinaryIO

import trtsub
from trtsub.backends.protocol import within
from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import read_manifest
from trtsub.errors import DeviceFullError
from trtsub.graph.loading import external_files
from trtsub.graph.model_files import read_model
from trtsub.pipes import take_standard_pipes
from trtsub.serving.bundle_cache import digest_of
from trtsub.serving.headroom import Shapes, with_headroom
from trtsub.serving.job import DEVICE_IS_FULL, NEEDS_A_REQUEST, Order


def fulfil(order: Order) -> None:
    cache, had = order.cache, order.had
    if digest_of(order.model) != order.digest:
        raise trtsub.ModelError("its file has changed since the session opened it")
    if cache is None:
        _compile(order, had)
        return
    cache.note_external_data(external_files(read_model(order.model)))
    key = cache.key()
    with cache.lock():
        if cache.fetch(key, order.bundle):
            found = read_manifest(order.bundle)
            if found != had and (not order.learns or _holds(found, order.requests)):
                return
            had = found
        _compile(order, had)
        if read_manifest(order.bundle).is_cacheable:
            cache.keep(key, order.bundle)


def _compile(order: Order, had: Manifest | None) -> None:
    options = dict(order.options)
    options["samples"] = [*options.get("samples", ()), *order.requests] or None
    if order.learns and order.requests and "profiles" not in options:
        learned = with_headroom(order.model, order.requests, _ends(had), options)
        # If the model refuses the headroom after all, the requests' own ranges have to do.
        with contextlib.suppress(trtsub.OptionError):
            shapes = {**options.get("shapes", {}), **learned}
            trtsub.compile(order.model, order.bundle, **options | {"shapes": shapes})
            return
    trtsub.compile(order.model, order.bundle, **options)


def _ends(manifest: Manifest | None) -> list[Shapes]:
    """The least and the most that a bundle takes."""
    ranges = _input_ranges(manifest) if manifest else {}
    return [{name: tuple(each[n]) for name, each in ranges.items()} for n in (0, 2) if ranges]


def _holds(manifest: Manifest, requests: list[dict[str, Any]]) -> bool:
    ranges = _input_ranges(manifest).items()
    return all(within(getattr(r[n], "shape", p[1]), p) for r in requests for n, p in ranges)


def _input_ranges(manifest: Manifest) -> dict[str, Any]:
    shapes = (each for each in manifest.ranges if each.kind == "shape")
    return {each.name: each.points for each in shapes if each.name in manifest.program.inputs}


def _reply_to(packed: bytes) -> str:
    try:
        fulfil(order := pickle.loads(packed))
    except trtsub.OptionError as error:
        return NEEDS_A_REQUEST if "samples" in str(error) and not order.requests else str(error)
    except DeviceFullError:
        return DEVICE_IS_FULL
    except trtsub.Error as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _end_with_the_parent(pipe: BinaryIO, scratch: str) -> None:
    pipe.read(1)
    shutil.rmtree(scratch, ignore_errors=True)
    if sys.platform != "win32":
        # With the builder, which would finish its build first.
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


def main() -> None:
    pipe, replies = take_standard_pipes()
    # Requests come first.
    with contextlib.suppress(AttributeError, OSError):
        os.nice(5)
    # The compiler is imported now, and the requests that arrive meanwhile are in the order.
    _ = trtsub.compile
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        pickle.dump("", replies)
        replies.flush()
        packed = pickle.load(pipe)
        threading.Thread(None, _end_with_the_parent, args=(pipe, sys.argv[1]), daemon=True).start()
        pickle.dump(_reply_to(packed), replies)
        replies.flush()
    _end_with_the_parent(pipe, sys.argv[1])


if __name__ == "__main__":
    main()
