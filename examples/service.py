"""Serves a Keras classifier and a streaming PyTorch text model from one FastAPI process, on this machine only.

Usage: python examples/service.py [--port PORT]

    curl 'http://127.0.0.1:8000/continue?prompt=the+quick&count=40'

Both models are tiny, and are trained as they are built. Kill either worker, and its model comes back.
"""

import argparse
import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse

import coexist

TEXT = "the quick brown fox jumps over a lazy dog, and then it runs home. "
CONTEXT = 6


class Digits:
    """Names the digit in a picture of 8 by 8 pixels, each from 0 to 16."""

    def __init__(self) -> None:
        import keras
        from sklearn.datasets import load_digits

        keras.utils.set_random_seed(0)
        pictures, labels = load_digits(return_X_y=True)
        self.model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
        self.model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        self.model.fit(pictures / 16, labels, batch_size=128, epochs=15, verbose=0)

    def classify(self, pixels: np.typing.NDArray[np.float32]) -> int:
        return int(np.argmax(self.model(pixels[None] / 16)))


class Writer:
    """Continues the one sentence that it knows, a letter at a time."""

    def __init__(self) -> None:
        import torch
        from torch import nn

        torch.manual_seed(0)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256)).to(self.device)
        rows = torch.tensor(list((TEXT * 2).encode()), device=self.device).unfold(0, CONTEXT + 1, 1)
        optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
        for _ in range(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(rows[:, :-1]), rows[:, -1]).backward()
            optimizer.step()
        self.model.requires_grad_(False)

    def stream(self, prompt: str, count: int) -> Iterator[str]:
        import torch

        letters = list(prompt.encode().rjust(CONTEXT))[-CONTEXT:]
        for _ in range(count):
            letters = [*letters[1:], int(self.model(torch.tensor([letters], device=self.device)).argmax())]
            yield chr(letters[-1])


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with (
        coexist.Worker("tensorflow", memory="1GiB", restart=True, name="digits") as app.state.tensorflow,
        coexist.Worker("torch", memory="1GiB", restart=True, name="writer") as app.state.torch,
    ):
        app.state.digits, app.state.writer = await asyncio.gather(
            asyncio.to_thread(app.state.tensorflow.create, Digits), asyncio.to_thread(app.state.torch.create, Writer)
        )
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/digit")
async def digit(pixels: Annotated[list[float], Body(min_length=64, max_length=64)]) -> int:
    return int(await app.state.tensorflow.submit(app.state.digits.classify, np.array(pixels, "float32")))


@app.get("/continue")
async def continue_text(prompt: str, count: Annotated[int, Query(ge=0)] = 40) -> StreamingResponse:
    # If the client goes, the stream is cancelled, and the generator in the worker ends.
    return StreamingResponse(app.state.writer.stream(prompt, count), media_type="text/plain")


@app.get("/pids")
async def pids() -> list[int]:
    return [await worker.submit(os.getpid) for worker in (app.state.tensorflow, app.state.torch)]


@app.exception_handler(coexist.WorkerDied)
async def ask_to_retry(_request: Request, _error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "The model is restarting."}, status_code=503, headers={"Retry-After": "1"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, access_log=False)
