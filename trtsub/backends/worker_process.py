"""The process that hosts a builder. Requests arrive on standard input, as pickles."""

import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from trtsub.backends.protocol import Backend, Builder, BuildSettings, Identity
from trtsub.errors import Error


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


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        # The compile is over or was killed. A build under way must not outlive it.
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Builders print past their loggers. That goes with standard error, into the log.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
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
