"""The case of a seed."""

import contextlib
from dataclasses import replace

import numpy as np

from tests.fuzz import arithmetic, control, layers, movement
from tests.fuzz.case import Case, answers, assembled, declared, reads
from tests.fuzz.draft import Draft, Value

MOVES = [*arithmetic.MOVES, *movement.MOVES, *layers.MOVES, *control.MOVES]
FEWEST_NODES, MOST_NODES = 8, 40


def generate(seed):
    random = np.random.default_rng(seed)
    while True:
        case = _drawn_case(random)
        # ONNX Runtime refuses a few graphs whose every node it runs, as it infers a wrong shape.
        with contextlib.suppress(Exception):
            answers(case.model, case.requests)
            return replace(case, requests=(*case.requests, *_unusual_requests(case, random)))


def _unusual_requests(case, random):
    """Very small values, very large ones, and a NaN. The graph was drawn to be tame without them."""

    def with_nan(x):
        return np.where(np.arange(x.size).reshape(x.shape) == random.integers(x.size), np.nan, x)

    for change in (lambda x: x * 1e-6), (lambda x: x * 1e6), with_nan:
        given = case.requests[0].items()
        feed = {name: change(x) if x.dtype.kind == "f" else x for name, x in given}
        with contextlib.suppress(Exception):
            answers(case.model, [feed])
            yield feed


def _drawn_case(random):
    ranges = {"n": _range(random, 1, 4), "t": _range(random, int(random.integers(1, 5)), 9)}
    sizes = _request_sizes(random, ranges)
    layouts = _layouts(random)
    inputs = [
        Value(name, tuple(_drawn(random, dtype, [each.get(d, d) for d in dims]) for each in sizes))
        for name, (dtype, dims) in layouts.items()
    ]

    draft = Draft(random, inputs, int(random.integers(9, 25)), may_be_empty=random.random() < 0.25)
    wanted = random.integers(FEWEST_NODES, MOST_NODES + 1)
    while len(draft.nodes) < wanted:
        draft.attempt(draft.choose(*MOVES), MOST_NODES)

    read = set().union(*map(reads, draft.nodes))
    inputs, made = [v for v in inputs if v.name in read], draft.values[len(inputs) :]
    outputs = [value for value in made if value.name not in read or random.random() < 0.05]
    model = assembled(
        draft.opset,
        draft.nodes,
        [declared(value.name, value.arrays[0], layouts[value.name][1]) for value in inputs],
        [declared(value.name, value.arrays[0]) for value in outputs],
        [weight for weight in draft.weights if weight.name in read],
    )
    shapes = {
        value.name: [
            tuple(ranges[d][end] if d in ranges else d for d in layouts[value.name][1])
            for end in range(3)
        ]
        for value in inputs
    }
    cuts = {draft.choose(*draft.nodes).name for _ in range(draft.choose(0, 0, 1, 2))}
    requests = [{v.name: v.arrays[index] for v in inputs} for index in range(len(sizes))]
    return Case(model, shapes, tuple(sorted(cuts)), tuple(requests))


def _range(random, low, most):
    high = int(random.integers(low + 2, most + 1))
    return low, int(random.integers(low, high + 1)), high


def _request_sizes(random, ranges):
    """Opt first. Then they grow and shrink, and take each dimension to its ends apart."""
    n, t = ranges["n"], ranges["t"]
    inside = tuple(int(random.integers(low + 1, high)) for low, _, high in (n, t))
    pairs = [(n[1], t[1]), (n[2], t[2]), (n[0], t[0]), (n[0], t[2]), (n[2], t[0]), inside]
    return [dict(zip("nt", pair, strict=True)) for pair in pairs]


def _layouts(random):
    width = int(random.choice([2, 3, 4, 8]))
    choices = [["n", "t", width], ["n", width, "t"], ["n", width, "t", 4], ["t", width]]
    dims = choices[random.integers(len(choices))]
    others = {
        "ids": (random.choice(["int32", "int64"]), ["n", "t"]),
        "mask": ("bool", dims),
        "y": ("float32", dims[random.integers(2) :]),
    }
    kept = {name: layout for name, layout in others.items() if random.random() < 0.4}
    return kept | {"x": ("float32", dims)}


def _drawn(random, dtype, shape):
    if dtype == "float32":
        return random.standard_normal(shape).astype(dtype)
    return random.integers(*((0, 2) if dtype == "bool" else (-4, 9)), shape).astype(dtype)
