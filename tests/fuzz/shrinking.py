"""Makes a case smaller for as long as it fails."""

from dataclasses import replace

from tests.fuzz.case import Case, assembled, declared, reads, traced


def shrink(case, fails):
    """`fails` takes a case. Each candidate is smaller than the last, so this ends."""
    tensors = traced(case.model, case.requests)
    while smaller := next(filter(fails, _candidates(case, tensors)), None):
        case = smaller
    return case


def _candidates(case, tensors):
    nodes, outputs = case.model.graph.node, [info.name for info in case.model.graph.output]
    if case.cpu_nodes:
        yield replace(case, cpu_nodes=())
    if len(outputs) > 1:
        half = len(outputs) // 2
        yield _rebuilt(case, tensors, outputs[:half])
        yield _rebuilt(case, tensors, outputs[half:])
    # Late nodes first, since each takes its ancestors with it.
    for node in reversed(nodes):
        fed = set(node.output)
        if not fed & set(outputs) and not any(_may_be_shape(tensors[name]) for name in fed):
            yield _rebuilt(case, tensors, outputs, without=node.name)
    made = {name for node in nodes for name in node.output}
    for node in reversed(nodes):
        if set(node.output) & set(outputs) and not any(set(node.output) & reads(n) for n in nodes):
            kept = (set(outputs) - set(node.output)) | (reads(node) & made)
            if kept:
                yield _rebuilt(case, tensors, sorted(kept))
    if len(outputs) > 2:
        for dropped in outputs:
            yield _rebuilt(case, tensors, [name for name in outputs if name != dropped])


def _may_be_shape(arrays):
    """As an input, it would need a range of values."""
    return arrays[0].dtype.kind == "i" and arrays[0].ndim < 2


def _rebuilt(case, tensors, outputs, without=None):
    """Only what `outputs` need. The results of the node `without` become inputs."""
    graph, needed, nodes = case.model.graph, set(outputs), []
    for node in reversed(graph.node):
        if node.name != without and needed & set(node.output):
            nodes.insert(0, node)
            needed |= reads(node)
    weights = [weight for weight in graph.initializer if weight.name in needed]
    needed -= {name for node in nodes for name in node.output} | {w.name for w in weights}

    inputs, shapes, symbols = [], {}, {}
    for name in sorted(needed):
        axes = list(zip(*(array.shape for array in tensors[name]), strict=True))
        dims = [
            sizes[0] if len(set(sizes)) == 1 else symbols.setdefault(sizes, f"d{len(symbols)}")
            for sizes in axes
        ]
        inputs.append(declared(name, tensors[name][0], dims))
        if any(isinstance(dim, str) for dim in dims):
            shapes[name] = [tuple(map(min, axes)), tensors[name][0].shape, tuple(map(max, axes))]
    return Case(
        assembled(
            case.model.opset_import[0].version,
            nodes,
            inputs,
            [declared(name, tensors[name][0]) for name in outputs],
            weights,
        ),
        shapes,
        tuple(node.name for node in nodes if node.name in case.cpu_nodes),
        tuple({n: tensors[n][i] for n in sorted(needed)} for i in range(len(case.requests))),
    )
