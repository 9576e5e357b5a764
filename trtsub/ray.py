"""Scale-out on Ray, from the `ray` extra. The bundle's path must be readable on every node."""

import asyncio
import json
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtsub.bundle.reading import Bundle, PathLike, read_manifest
from trtsub.errors import Error, OptionError, printable
from trtsub.options.readers import path_of, whole_number
from trtsub.requests.feeds import Signature
from trtsub.runtime.engines import needs_gpu
from trtsub.runtime.loading import load
from trtsub.serving.batching import Arrays, groups, run_group
from trtsub.serving.row_mixing import why_not_to_join
from trtsub.values import Value

try:
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
except ImportError as error:
    raise ImportError("trtsub.ray needs Ray. Install trtsub's `ray` extra.") from error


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
    max_batch_size: int = 1,
    batch_wait_seconds: float = 0.005,
    load_options: Mapping[str, Any] | None = None,
    **serve_options: Any,
) -> Any:
    """A Serve application, with one session for each replica. It joins requests only if asked."""
    path = path_of("bundle", bundle).absolute()
    manifest, libraries = read_manifest(path), (load_options or {}).get("op_libraries")
    if whole_number("max_batch_size", max_batch_size, least=1) > 1 and (
        why := why_not_to_join(Bundle(path), libraries)
    ):
        raise OptionError(f"Requests cannot be joined: {printable(why)}. Set max_batch_size=1.")
    options: dict[str, Any] = {
        "name": "trtsub",
        "max_ongoing_requests": max(16, 2 * max_batch_size),
    }
    options |= serve_options
    if needs_gpu(manifest):
        # Ray hides the GPUs from an actor that asks for none.
        options["ray_actor_options"] = {"num_gpus": 1} | dict(
            serve_options.get("ray_actor_options") or {}
        )
    replica: Any = serve.deployment(**options)(_Replica)
    return replica.bind(str(path), max_batch_size, batch_wait_seconds, dict(load_options or {}))


class _Replica:
    def __init__(self, bundle: str, most_rows: int, wait: float, options: dict[str, Any]) -> None:
        # A replica has a process to itself, so no other code can meet a graph's capture.
        options = {"cuda_graphs": True} | options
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

    async def _answer(self, feed: Mapping[str, Value]) -> Arrays:
        feed = self._signature.check(feed)
        if self._most_rows == 1:
            return await asyncio.to_thread(self._predictor, feed)
        result = await self._batched(feed)
        if isinstance(result, Error):
            raise result
        return result  # type: ignore[no-any-return]

    @serve.batch  # type: ignore[untyped-decorator]
    async def _batched(self, feeds: list[Arrays]) -> list[Arrays | Error]:
        runs = (
            asyncio.to_thread(run_group, self._predictor, feeds, group)
            for group in groups(feeds, self._most_rows)
        )
        answers = ChainMap(*await asyncio.gather(*runs))
        return [answers[number] for number in range(len(feeds))]
