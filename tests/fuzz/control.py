"""Moves that add an If or a Loop, whose bodies read values from outside."""

from onnx.parser import parse_graph


def branch(g):
    x, tag = g.pick(), f"b{len(g.nodes)}"
    if g.between(0, 1):
        size = g.add("Gather", g.add("Shape", x), g.axis(x))
        condition = g.add("Greater", size, int(size.arrays[0]) - g.between(0, 1))
    else:
        condition = g.add("Greater", g.add("ReduceMean", g.pick(), keepdims=0), 0.013)
    bodies = {
        f"{side}_branch": parse_graph(
            f"{side} () => ({_floats(x)} {tag}_{side}) {{ {tag}_{side} = {_step(g, x.name, x)} }}"
        )
        for side in ("then", "else")
    }
    g.add("If", condition, **bodies)


def loop(g):
    x, tag, scans = g.pick(ranks=range(1, 5)), f"l{len(g.nodes)}", g.between(0, 1)
    trips = g.between(1, 3) if g.between(0, 1) else g.add("Gather", g.add("Shape", x), g.axis(x))
    if scans and not isinstance(trips, int):
        # After no turn, ONNX leaves the other sizes of a stacked output open.
        trips = g.add("Add", trips, 1)
    scanned = f", {_floats(x)} {tag}_row" * scans
    body = f"""body (int64 {tag}_i, bool {tag}_go, {_floats(x)} {tag}_in)
        => (bool {tag}_on, {_floats(x)} {tag}_out {scanned}) {{
        {tag}_on = Identity({tag}_go)
        {tag}_mid = {_step(g, f"{tag}_in", x)}
        {tag}_out = {g.choose("Tanh", "Sigmoid", "Softsign")}({tag}_mid)
        {f"{tag}_row = Neg({tag}_mid)" * scans}
    }}"""
    g.add("Loop", trips, g.constant(True, bool), x, outputs=1 + scans, body=parse_graph(body))


def _floats(x):
    return f"float[{','.join('?' * x.rank)}]"


def _step(g, name, like):
    if g.between(0, 1):
        return f"{g.choose('Relu', 'Neg', 'Sin', 'Softmax', 'Identity')}({name})"
    other = g.pick(where=lambda value: value.sizes == like.sizes)
    return f"{g.choose('Add', 'Sub', 'Max')}({name}, {other.name})"


MOVES = [branch, loop]
