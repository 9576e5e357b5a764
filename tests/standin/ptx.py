"""Runs a kernel of straight-line PTX, all its threads at once. It knows the instructions that trtsub uses."""

import re

import numpy as np

from tests.standin.gpu import require

_OPERATIONS = {
    "mov": lambda a: a,
    "mad": lambda a, b, c: a * b + c,
    "setp": np.greater_equal,
    "div": np.floor_divide,
    "rem": np.remainder,
    "add": np.add,
    "sub": np.subtract,
}
_TYPES = {
    "u64": np.int64,
    "f16": np.float16,
    "f32": np.float32,
    "b16": np.float16,
    "b32": np.float32,
}


def kernels_in(text):
    """For each name, its parameters and its instructions."""
    return {
        name: (re.findall(r"\.u64 (\w+)", parameters), [e.strip() for e in body.split(";")[:-1]])
        for name, parameters, body in re.findall(r"(?s)\.entry (\w+)\((.*?)\)\s*{(.*?)}", text)
    }


def run(kernel, arguments, blocks, threads, gpu):
    names, instructions = kernel
    numbers = np.arange(blocks * threads)
    values = dict(zip(names, arguments, strict=True))
    values |= {"%ctaid.x": numbers // threads, "%tid.x": numbers % threads, "%ntid.x": threads}
    for line in (each for each in instructions if not each.startswith(".reg")):
        head, *operands = re.split(r"[\s,\[\]]+", line.rstrip("]"))
        op, *kinds = head.split(".")
        given = [int(each) if each.isdigit() else values.get(each) for each in operands]
        if op.startswith("@"):
            require(operands == ["ret"], "only a return may have a predicate")
            going_on = ~values[op[1:]]
            values = {n: each[going_on] if np.ndim(each) else each for n, each in values.items()}
        elif op == "ld" and kinds[0] == "param":
            values[operands[0]] = given[1]
        elif op in ("ld", "st"):
            addresses, dtype = given[op == "ld"], np.dtype(_TYPES[kinds[0]])
            first = int(addresses.min())
            memory = gpu.bytes_at(first, int(addresses.max()) - first + dtype.itemsize).view(dtype)
            positions = (addresses - first) // dtype.itemsize
            if op == "ld":
                values[operands[0]] = memory[positions]
            else:
                memory[positions] = given[1]
        elif op != "ret":
            with np.errstate(all="ignore"):
                values[operands[0]] = (
                    given[1].astype(_TYPES[kinds[-2]])
                    if op == "cvt"
                    else _OPERATIONS[op](*given[1:])
                )
