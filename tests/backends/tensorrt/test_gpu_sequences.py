"""State that stays on the device from step to step, on the stand-in and on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import assert_same, model, normal, runs

# One state grows, as a key cache does, and one keeps its shape.
PROTO = model(
    """(float[1,4] x, float[P,4] past, float[1,4] h) => (float[1,4] y, float[Q,4] present, float[1,4] next) {
        present = Concat<axis = 0>(past, x)  total = ReduceSum(present, first)
        y = Add(total, h)  next = Tanh(h) }""",
    first=[0],
)


def follow(session, seed, count):
    past, h = normal(2, 4, seed=seed), normal(1, 4, seed=seed)
    with session.sequence({"present": "past", "next": "h"}) as steps:
        for number in range(count):
            x = normal(1, 4, seed=100 * seed + number)
            outputs = steps.run(["y"], {"x": x} if number else {"x": x, "past": past, "h": h})
            past = np.concatenate([past, x])
            assert_same(outputs, [past.sum(0) + h])
            h = np.tanh(h)
            yield


def test_sequences_keep_their_state_on_the_device_and_interleave(rig):
    with rig.load(PROTO, shapes={"past": ((1, 4), (4, 4), (32, 4))}) as session:
        list(follow(session, 0, 12))
        steps = follow(session, 1, 12)
        next(steps)
        rig.calls.clear()
        list(steps)
        assert (rig.calls["upload"], rig.calls["download"], rig.calls["copy"]) == (11, 11, 0)
        sequences = [follow(session, seed, 4) for seed in range(4)]
        with ThreadPoolExecutor(3) as pool:
            for _ in range(5):
                list(pool.map(lambda each: next(each, None), sequences))
    assert runs(session) == {"engine_0": (40, 0)}
