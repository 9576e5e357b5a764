"""The functions that a Worker calls in its child process, which holds one open builder."""

from trtsub.backends.protocol import Backend, BackendBuilder, BuildSettings, Identity, Job, Outcome

_opened: dict[tuple[str, BuildSettings], BackendBuilder] = {}


def open_builder(backend: Backend, settings: BuildSettings) -> Identity:
    if (backend.name, settings) not in _opened:
        builder = backend.builder(settings)
        _opened.clear()
        _opened[backend.name, settings] = builder
    return _builder().identity()


def attempt(job: Job) -> Outcome:
    return _builder().attempt(job)


def supports(op: str) -> bool:
    return _builder().supports(op)


def is_device_idle() -> bool:
    return _builder().is_device_idle()


def _builder() -> BackendBuilder:
    (builder,) = _opened.values()
    return builder
