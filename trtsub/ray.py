"""Scale-out on Ray, from the `ray` extra. The bundle's path must be readable on every node."""

import asyncio
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.bundle.reading import PathLike, read_manifest
from trtsub.errors import Error, OptionError, RequestError
from trtsub.feeds import Signature
from trtsub.runtime.loading import load
from trtsub.settings import path_of

try:
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
except ImportError as error:
    raise ImportError("trtsub.ray needs Ray. Install trtsub's `ray` extra.") from error

Arrays = dict[str, Any]


class Predictor:
    """For `Dataset.map_batches`. Columns that are no inputs of the model pass through."""

    def __init__(self, bundle: PathLike, **options: Any) -> None:
        self.session = load(bundle, **options)
        self._inputs = [port.name for port in self.session.get_inputs()]
        self._outputs = [port.name for port in self.session.get_outputs()]

    def __call__(self, batch: Mapping[str, Any]) -> Arrays:
        results = self.session.run(
            None, {name: batch[name] for name in self._inputs if name in batch}
        )
        others = {name: column for name, column in batch.items() if name not in self._inputs}
        return others | dict(zip(self._outputs, results, strict=True))


def deployment(
    bundle: PathLike,
    *,
    max_batch_size: int = 8,
    batch_wait_seconds: float = 0.005,
    load_options: Mapping[str, Any] | None = None,
    **serve_options: Any,
) -> Any:
    """A Serve application, with one session for each replica. It batches along the first axis."""
    path = path_of("bundle", bundle).absolute()
    manifest = read_manifest(path)
    for port in (*manifest.inputs, *manifest.outputs) if max_batch_size > 1 else ():
        if not port.shape or isinstance(port.shape[0], int):
            raise OptionError(f"'{port.name}' has no dynamic first axis. Set max_batch_size=1.")
    options = {"name": "trtsub", "max_ongoing_requests": 2 * max_batch_size} | serve_options
    replica: Any = serve.deployment(**options)(_Replica)
    return replica.bind(str(path), max_batch_size, batch_wait_seconds, dict(load_options or {}))


class _Replica:
    def __init__(self, bundle: str, most_rows: int, wait: float, options: dict[str, Any]) -> None:
        self._predictor, self._most_rows = Predictor(bundle, **options), most_rows
        self._predictor.session.warmup()
        self._signature = Signature(self._predictor.session.get_inputs())
        batched: Any = self._batched
        batched.set_max_batch_size(most_rows)
        batched.set_batch_wait_timeout_s(wait)

    async def __call__(self, request: Any) -> Any:
        """Takes a dict of arrays from a handle, or of lists as JSON over HTTP."""
        if not isinstance(request, Request):
            return await self._answer(request)
        try:
            results = await self._answer(await request.json())
        except ValueError as error:
            return JSONResponse({"error": str(error)}, 400)
        # JSONResponse refuses NaN and infinity, which a model may return.
        lists = {name: np.asarray(each).tolist() for name, each in results.items()}
        return Response(json.dumps(lists), media_type="application/json")

    def stats(self) -> dict[str, Any]:
        return self._predictor.session.stats()

    async def _answer(self, feed: Mapping[str, Any]) -> Arrays:
        result = await self._batched(self._signature.check(feed))
        if isinstance(result, Error):
            raise result
        return result  # type: ignore[no-any-return]

    @serve.batch  # type: ignore[untyped-decorator]
    async def _batched(self, feeds: list[Arrays]) -> list[Arrays | Error]:
        joined = groups(feeds, self._most_rows)
        runs = (asyncio.to_thread(self._run, [feeds[number] for number in each]) for each in joined)
        found = await asyncio.gather(*runs)
        results = dict(zip(itertools.chain(*joined), itertools.chain(*found), strict=True))
        return [results[number] for number in range(len(feeds))]

    def _run(self, feeds: Sequence[Arrays]) -> list[Arrays | Error]:
        try:
            if len(feeds) == 1:
                return [self._predictor(feeds[0])]
            joined = self._predictor({n: np.concatenate([f[n] for f in feeds]) for n in feeds[0]})
            edges = list(itertools.accumulate(map(_rows, feeds), initial=0))
            if any(len(each) != edges[-1] for each in joined.values()):
                raise RequestError("An output does not have one row for each row of the inputs.")
            return [{n: a[i:j] for n, a in joined.items()} for i, j in itertools.pairwise(edges)]
        except Error as error:
            # One request that fails must not fail the others.
            return [error] if len(feeds) == 1 else [self._run([feed])[0] for feed in feeds]


def groups(feeds: Sequence[Arrays], most_rows: int) -> list[list[int]]:
    """The requests that can be joined: alike but for their rows, and together within the limit."""
    alike: dict[Any, list[list[int]]] = defaultdict(list)
    for number, feed in enumerate(feeds):
        is_even = len({np.shape(each)[:1] for each in feed.values()}) == 1
        key = tuple(sorted((n, np.shape(a)[1:]) for n, a in feed.items())) if is_even else number
        found = alike[key]
        if found and sum(_rows(feeds[n]) for n in (*found[-1], number)) <= most_rows:
            found[-1].append(number)
        else:
            found.append([number])
    return [group for found in alike.values() for group in found]


def _rows(feed: Arrays) -> int:
    return len(next(iter(feed.values())))
