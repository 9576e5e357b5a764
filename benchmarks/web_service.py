"""A FastAPI service that embeds tokens with ONNX Runtime, and knows nothing of trtsub."""

import os

import numpy as np
import onnxruntime
from fastapi import FastAPI

app = FastAPI()
session = onnxruntime.InferenceSession(os.environ["MODEL"], providers=["CPUExecutionProvider"])


@app.get("/{seed}")
def embed(seed: int):
    ids = np.random.default_rng(seed).integers(1000, 30000, (1, 4 + seed % 28))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    embedding = session.run(None, feed)[0].mean(axis=1)[0].tolist()
    return {"embedding": embedding, "worker": os.getpid(), "provider": session.get_providers()[0]}
