"""Compiles a small model, and serves it from many threads and from asyncio."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

import trtsub

MODEL = """<ir_version: 9, opset_import: ["": 18]>
scores (float[rows,4] x) => (float[rows,4] y) { y = Softmax(x) }"""


async def answer_all(session, requests):
    return await asyncio.gather(*(session.run_async(None, feed) for feed in requests))


def main():
    shapes = {"x": ((1, 4), (4, 4), (8, 4))}
    trtsub.compile(onnx.parser.parse_model(MODEL), "scores.trtsub", shapes=shapes)
    requests = [{"x": np.ones((rows, 4), np.float32)} for rows in range(1, 11)]
    with trtsub.load("scores.trtsub", concurrency=2) as session:
        session.warmup(fallbacks=True)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda feed: session.run(None, feed), requests))
        asyncio.run(answer_all(session, requests))
        print(session.stats())


if __name__ == "__main__":
    main()
