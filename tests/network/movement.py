"""Layers that make, pick or rearrange values."""

import numpy as np

from tests.network.layers import Undefined, Untranslated, along, weights_of


def fill(layer, shape=None, start=None, deltas=None):
    if layer.operation.name != "LINSPACE":
        raise Untranslated("a random fill")
    shape = tuple(layer.shape if shape is None else shape)
    if start is None:
        start, deltas = layer.alpha, [layer.beta]
    grid = np.indices(shape, sparse=True)
    return start + sum(steps * delta for steps, delta in zip(grid, deltas, strict=True))


def shuffle(layer, x, shape=None):
    def transposed(value, order):
        return value.transpose([order[axis] for axis in range(value.ndim)])

    x = transposed(x, layer.first_transpose)
    shape = layer.reshape_dims if shape is None else shape
    if shape is not None:
        copies = layer.zero_is_placeholder
        x = x.reshape([x.shape[n] if copies and not size else size for n, size in enumerate(shape)])
    return transposed(x, layer.second_transpose)


def squeeze(layer, x, axes=None):
    if axes is not None:
        return x.squeeze(tuple(axes.ravel()))
    if x.shape.count(1) != tuple(layer.get_input(0).shape).count(1):
        raise Undefined("a Squeeze without axes, on a dynamic size that is 1")
    return x.squeeze()


def _reflected(at, size):
    period = max(2 * size - 2, 1)
    return np.minimum(at % period, -at % period)


def slice_(layer, x, start=None, shape=None, stride=None, filler=None, axes=None):
    given = ((start, "start"), (shape, "shape"), (stride, "stride"), (axes, "axes"))
    *spans, axes = (getattr(layer, name) if value is None else value for value, name in given)
    mode = layer.mode.name
    for axis, first, count, step in zip(
        range(x.ndim) if axes is None else axes, *spans, strict=True
    ):
        at, size = first + step * np.arange(count), x.shape[axis]
        outside = (at < 0) | (at >= size)
        if count < 0 or (mode == "STRICT_BOUNDS" and outside.any() and 0 not in tuple(spans[1])):
            raise Undefined(f"a slice of {count} from {first} by {step}, on an axis of {size}")
        if mode in ("FILL", "STRICT_BOUNDS") and outside.any():
            widths = [(0, int(each == axis % x.ndim)) for each in range(x.ndim)]
            x = np.pad(x, widths, constant_values=0 if filler is None else filler.item())
            at = np.where(outside, size, at)
        elif mode == "REFLECT":
            at = _reflected(at, size)
        x = x.take(at, axis, mode="wrap" if mode == "WRAP" else "clip")
    return x


def _coordinates(mode, indices, axis, batch_axes=0):
    """An index array for each axis of the data that the indices address."""
    if mode == "ND":
        batch = np.indices(indices.shape[:-1], sparse=True)[:batch_axes]
        return [*batch, *np.moveaxis(indices, -1, 0)]
    grid = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return grid


def gather(layer, x, indices):
    mode, batch_axes = layer.mode.name, layer.num_elementwise_dims
    if mode != "DEFAULT":
        picks = dict(enumerate(_coordinates(mode, indices, layer.axis, batch_axes)))
    elif batch_axes:
        raise Untranslated("a Gather with an elementwise dimension")
    else:
        picks = {layer.axis: indices}
    key, inside = [slice(None)] * x.ndim, True
    for axis, at in picks.items():
        if layer.get_input(0).shape[axis] < 0 and (at < 0).any():
            raise Undefined("a negative Gather index on a dynamic axis")
        fits = (at >= -x.shape[axis]) & (at < x.shape[axis])
        key[axis], inside = np.where(fits, at, 0), inside & fits
    picked, after = x[tuple(key)], x.ndim - 1 - max(picks)
    # What is out of range reads as zero.
    return np.where(np.reshape(inside, np.shape(inside) + (1,) * after), picked, x.dtype.type(0))


def scatter(layer, x, indices, updates):
    """The documentation is silent on negative indices. They get the rule of Gather."""
    key = tuple(_coordinates(layer.mode.name, indices, layer.axis))
    if any(layer.get_input(0).shape[n] < 0 and (at < 0).any() for n, at in enumerate(key)):
        raise Undefined("a negative Scatter index on a dynamic axis")
    writes, result = np.zeros(x.shape[: len(key)], int), x.copy()
    np.add.at(writes, key, 1)
    if (writes > 1).any():
        raise Undefined("a Scatter that writes an element twice")
    result[key] = updates
    return result


def one_hot(layer, indices, values, depth):
    classes = along(np.arange(depth.item()), layer.axis, indices.ndim + 1)
    return np.where(np.expand_dims(indices, layer.axis) == classes, values[1], values[0])


def reverse_sequence(layer, x, lengths):
    steps = along(np.arange(x.shape[layer.sequence_axis]), layer.sequence_axis, x.ndim)
    lengths = along(lengths, layer.batch_axis, x.ndim)
    at = np.where(steps < lengths, lengths - 1 - steps, steps)
    return np.take_along_axis(x, at, layer.sequence_axis)


def update_cache(layer, cache, update, starts):
    result = cache.copy()
    for row, start in enumerate(starts):
        result[row, :, start : start + update.shape[2]] = update[row]
    return result


LAYERS = {
    "CONCATENATION": lambda layer, *parts: np.concatenate(parts, layer.axis),
    "CONDITIONAL_INPUT": lambda layer, x: x,
    "CONSTANT": lambda layer: weights_of(layer.weights).reshape(tuple(layer.shape)),
    "FILL": fill,
    "GATHER": gather,
    "KV_CACHE_UPDATE": update_cache,
    "ONE_HOT": one_hot,
    "REVERSE_SEQUENCE": reverse_sequence,
    "SCATTER": scatter,
    "SHAPE": lambda layer, x: np.array(x.shape),
    "SHUFFLE": shuffle,
    "SLICE": slice_,
    "SQUEEZE": squeeze,
    "UNSQUEEZE": lambda layer, x, axes: np.expand_dims(x, tuple(axes.ravel())),
}
