"""On random graphs with random CPU ops, the plan is in order, minimal and right."""

import functools

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import cpu_reasons, engine_count, model, segments

ENGINE_OPS = {"Tanh": 1, "Neg": 1, "Add": 2, "Max": 2}
CPU_OPS = {"Cos": 1, "Sub": 2}


@st.composite
def graphs(draw):
    nodes = {}
    for index in range(draw(st.integers(2, 14))):
        op = draw(st.sampled_from([*ENGINE_OPS, *CPU_OPS]))
        recent = st.sampled_from(["x", *nodes][::-1][:4])
        nodes[f"n{index}"] = op, [draw(recent) for _ in range((ENGINE_OPS | CPU_OPS)[op])]
    read = {name for _, inputs in nodes.values() for name in inputs}
    return nodes, [name for name in nodes if name not in read or draw(st.integers(0, 5)) == 5]


def fewest_engines(nodes):
    """Each stretch of engine nodes along one path needs an engine of its own."""

    @functools.cache
    def stretches(name):
        if name == "x":
            return 0
        op, inputs = nodes[name]
        starts = [op in ENGINE_OPS and (n == "x" or nodes[n][0] in CPU_OPS) for n in inputs]
        return max(stretches(each) + start for each, start in zip(inputs, starts, strict=True))

    return max(map(stretches, nodes))


@settings(max_examples=60)
@given(graphs(), st.sampled_from(["dependency", "dependency", "file"]))
def test_random_graphs(offload, graph, order):
    nodes, outputs = graph
    body = " ".join(f"{name} = {op}({', '.join(inputs)})" for name, (op, inputs) in nodes.items())
    proto = model(f"(float[3] x) => ({', '.join(f'float[3] {n}' for n in outputs)}) {{ {body} }}")
    report = offload(proto, cpu_ops=list(CPU_OPS), order=order)

    assert cpu_reasons(report).keys() == {name for name, (op, _) in nodes.items() if op in CPU_OPS}
    at_hand, wanted = {"x"}, {*outputs, *(n for s in segments(report) for n in s["inputs"])}
    for segment in segments(report):
        assert at_hand >= set(segment["inputs"])
        assert wanted >= set(segment["outputs"])
        at_hand.update(segment["outputs"])
    placed = [node["name"] for segment in segments(report) for node in segment["nodes"]]
    assert sorted(placed) == sorted(nodes)
    if order == "file":
        assert placed == list(nodes)
    else:
        assert engine_count(report) == fewest_engines(nodes)
