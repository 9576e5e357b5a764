"""The process that hosts a builder. Requests arrive on standard input, as pickles."""

import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from trtsub.backends.protocol import Backend, Builder, BuildSettings, Identity
from trtsub.errors import Error
from trtsub.pipes import take_standard_pipes


class _Host:
    def __init__(self) -> None:
        self._builders: dict[tuple[str, BuildSettings], Builder] = {}
        self.builder: Any = None

    def open(self, backend: Backend, settings: BuildSettings) -> Identity:
        key = backend.name, settings
        self._builders = {key: self._builders.get(key) or backend.builder(settings)}
        self.builder = self._builders[key]
        return self._builders[key].identity()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def _listen(pipe: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        # The compile is over or was killed. A build under way must not outlive it.
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipe, replies = take_standard_pipes()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    host = _Host()
    while True:
        method, arguments = requests.get()
        try:
            reply = getattr(host if hasattr(host, method) else host.builder, method)(*arguments)
        except (Error, OSError) as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
