"""Serves several users of SmolLM2, who come and go, and streams each one's tokens.

    python examples/chat_server.py [--backend openvino] [--precision fp16]

Each round gives every active user one token, in one run of the engine. An HTTP handler would call
`Server.reply` as `user` does here. It needs the `bench` extra.
"""

import argparse
import asyncio
import contextlib
import tempfile
from dataclasses import dataclass, field

import numpy as np
from generate import MODEL, export
from transformers import AutoTokenizer

import trtsub

QUESTIONS = (
    "Name a large city in France.",
    "What do bees make?",
    "Write one line about the sea.",
    "Why is the sky blue?",
    "Count to five.",
)
MOST_USERS, MOST_TOKENS = 4, 32


@dataclass(eq=False)
class Reply:
    sequence: object
    # The tokens that the sequence has not had yet: the prompt, and then the latest one.
    unread: list
    end: int
    left: int = MOST_TOKENS
    # Tokens, and then None or an error.
    tokens: asyncio.Queue = field(default_factory=asyncio.Queue)


class Server:
    def __init__(self, session):
        self.session, self.active, self.has_work = session, [], asyncio.Event()
        self.seats, self.random = asyncio.Semaphore(MOST_USERS), np.random.default_rng(0)

    async def reply(self, prompt, end):
        """Yields tokens until the model ends, or until the caller stops reading."""
        if not prompt:
            raise ValueError("The prompt is empty.")
        async with self.seats:
            self.active.append(reply := Reply(self.session.sequence(), prompt, end))
            self.has_work.set()
            try:
                while (token := await reply.tokens.get()) is not None:
                    if isinstance(token, Exception):
                        raise token
                    yield token
            finally:
                reply.unread = []

    async def serve(self):
        while await self.has_work.wait():
            for each in (each for each in self.active if not each.unread):
                each.sequence.close()
            self.active = [each for each in self.active if each.unread]
            if not self.active:
                self.has_work.clear()
                continue
            # A newcomer's prompt goes alone, so that a bad one fails nobody else.
            newcomers = [each for each in self.active if not each.sequence.length]
            await self.step(newcomers[:1] or list(self.active))

    async def step(self, replies):
        sequences = [each.sequence for each in replies]
        feeds = [{"input_ids": np.array([each.unread])} for each in replies]
        try:
            answers = await asyncio.to_thread(
                self.session.run_batch, sequences, ["logits"], feeds, logits_to_keep=1
            )
            results = [self.sample(logits[0, -1]) for (logits,) in answers]
        except Exception as error:
            results = [error] * len(replies)
        for each, result in zip(replies, results, strict=True):
            each.left -= 1
            if result != each.end:
                each.tokens.put_nowait(result)
            goes_on = each.unread and each.left and isinstance(result, int) and result != each.end
            each.unread = [result] if goes_on else []
            if not goes_on:
                each.tokens.put_nowait(None)

    def sample(self, logits, temperature=0.3):
        return int((logits / temperature + self.random.gumbel(size=len(logits))).argmax())


async def user(number, server, tokenizer):
    await asyncio.sleep(0.3 * number)
    chat = f"<|im_start|>user\n{QUESTIONS[number]}<|im_end|>\n<|im_start|>assistant\n"
    stream, answer = server.reply(tokenizer.encode(chat), tokenizer.eos_token_id), []
    async with contextlib.aclosing(stream):
        async for token in stream:
            print(f"[{number}]{tokenizer.decode(token).strip()}", end=" ", flush=True)
            answer.append(token)
    return f"> {QUESTIONS[number]}\n{tokenizer.decode(answer)}"


async def run(session):
    server, tokenizer = Server(session), AutoTokenizer.from_pretrained(MODEL)
    serving = asyncio.create_task(server.serve())
    answers = await asyncio.gather(*(user(n, server, tokenizer) for n in range(len(QUESTIONS))))
    serving.cancel()
    print("", *answers, session.stats(), sep="\n\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="fp32")
    options = vars(parser.parse_args()) | {"context": 2048, "dims": {"batch": (1, 1, MOST_USERS)}}
    with tempfile.TemporaryDirectory() as folder:
        export(model := f"{folder}/smollm2.onnx")
        trtsub.compile(model, f"{folder}/b", **options)
        with trtsub.load(f"{folder}/b") as session:
            asyncio.run(run(session))


if __name__ == "__main__":
    main()
