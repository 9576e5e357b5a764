"""Layers that read a neighbourhood: convolutions, pools and resampling."""

import functools

import numpy as np
import onnx.parser
import onnxruntime

from tests.network.layers import along, weights_of


def _padded(x, before, after, value=0):
    """Pads the last axes. A negative amount crops."""
    widths = [(0, 0)] * (x.ndim - len(before)) + list(zip(before, after, strict=True))
    x = np.pad(x, np.maximum(widths, 0), constant_values=value)
    crops = zip(np.maximum(np.negative(widths), 0), x.shape, strict=True)
    return x[tuple(slice(start, size - end) for (start, end), size in crops)]


def _padding(layer, same):
    """Before and after. `same` is the total that the SAME modes share out."""
    if layer.padding_mode.name.startswith("EXPLICIT"):
        return np.array(layer.pre_padding), np.array(layer.post_padding)
    same = np.maximum(same, 0)
    halves = same // 2, same - same // 2
    return halves if layer.padding_mode.name == "SAME_UPPER" else halves[::-1]


def _taps(window, dilation, stride, counts):
    """For each place in the window, the slice of the image that it visits."""
    for place in np.ndindex(*window):
        spans = zip(np.multiply(place, dilation), stride, counts, strict=True)
        yield (..., *(slice(start, start + step * count, step) for start, step, count in spans))


def _windows(layer, x, window, dilation, padding=0, overhang=0):
    """The taps of the padded image. Rounding up may make a window overhang the padding."""
    sizes, stride = np.array(x.shape[-len(window) :]), np.array(layer.stride_nd)
    reach = 1 + (np.array(window) - 1) * dilation
    before, after = _padding(layer, (sizes - 1) // stride * stride + reach - sizes)
    x, room = _padded(x, before, after, padding), sizes + before + after - reach
    if layer.padding_mode.name == "EXPLICIT_ROUND_UP":
        x, room = _padded(x, 0 * room, -room % stride, overhang), room + -room % stride
    return [x[tap] for tap in _taps(window, dilation, stride, room // stride + 1)]


def _grouped_product(kernel, x):
    """[G, K, C] by [N, G * C, ...], giving [N, G * K, ...]."""
    groups, maps, channels = kernel.shape
    columns = x.reshape(len(x), groups, channels, np.prod(x.shape[2:]))
    product = kernel * columns if channels == 1 else np.ascontiguousarray(kernel) @ columns
    return product.reshape(len(x), groups * maps, *x.shape[2:])


def _biased(layer, x, bias):
    bias = weights_of(layer.bias) if bias is None else bias
    return x + along(bias, 1, x.ndim) if bias.size else x


def convolution(layer, x, kernel=None, bias=None):
    taps = _windows(layer, x, tuple(layer.kernel_size_nd), tuple(layer.dilation_nd))
    kernel = weights_of(layer.kernel) if kernel is None else kernel
    kernel = kernel.reshape(layer.num_groups, -1, x.shape[1] // layer.num_groups, len(taps))
    total = sum(_grouped_product(kernel[..., n], tap) for n, tap in enumerate(taps))
    return _biased(layer, total, bias)


def deconvolution(layer, x, kernel=None, bias=None):
    window, dilation, stride = map(
        np.array, (layer.kernel_size_nd, layer.dilation_nd, layer.stride_nd)
    )
    reach, sizes = 1 + (window - 1) * dilation, np.array(x.shape[2:])
    kernel = weights_of(layer.kernel) if kernel is None else kernel
    kernel = kernel.reshape(layer.num_groups, x.shape[1] // layer.num_groups, -1, window.prod())
    total = np.zeros((len(x), layer.num_output_maps, *(sizes - 1) * stride + reach), np.float32)
    for n, tap in enumerate(_taps(window, dilation, stride, sizes)):
        total[tap] += _grouped_product(kernel[..., n].swapaxes(1, 2), x)
    before, after = _padding(layer, reach - stride)
    return _biased(layer, _padded(total, -before, -after), bias)


def pooling(layer, x):
    window = tuple(layer.window_size_nd)
    if layer.type.name == "MAX":
        least = np.iinfo(x.dtype).min if x.dtype.kind == "i" else -np.inf
        return functools.reduce(np.maximum, _windows(layer, x, window, 1, least, least))
    ones = np.ones(x.shape[-len(window) :], np.float32)
    counts = sum(_windows(layer, ones, window, 1, not layer.average_count_excludes_padding))
    return sum(_windows(layer, x, window, 1)) / counts


def local_response(layer, x):
    size = layer.window_size
    squares = _padded(np.moveaxis(x * x, -3, -1), [size // 2], [size // 2])
    means = np.lib.stride_tricks.sliding_window_view(squares, size, -1).mean(-1)
    return x / (layer.k + layer.alpha * np.moveaxis(means, -1, -3)) ** layer.beta


_ORIGINS = {
    "ALIGN_CORNERS": lambda at, old, new: at * (old - 1) / max(new - 1, 1),
    "ASYMMETRIC": lambda at, old, new: at * old / new,
    "HALF_PIXEL": lambda at, old, new: (at + 0.5) * old / new - 0.5,
}
_ROUNDINGS = {
    "HALF_UP": lambda at: np.floor(at + 0.5),
    "HALF_DOWN": lambda at: np.ceil(at - 0.5),
    "FLOOR": np.floor,
    "CEIL": np.ceil,
}


def _resized_axis(layer, x, axis, new):
    old = x.shape[axis]
    at = _ORIGINS[layer.coordinate_transformation.name](np.arange(new), old, new)
    if new == 1 and layer.selector_for_single_pixel.name == "UPPER":
        at = np.zeros(1)
    if layer.resize_mode.name == "NEAREST":
        return x.take(_ROUNDINGS[layer.nearest_rounding.name](at).astype(int), axis, mode="clip")
    cubic, a = layer.resize_mode.name == "CUBIC", layer.cubic_coeff
    places = np.add.outer([-1, 0, 1, 2] if cubic else [0, 1], np.floor(at).astype(int))
    gap = abs(places - at)
    shares = 1 - gap
    if cubic:
        near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
        shares = np.where(gap <= 1, near, far)
    if layer.exclude_outside:
        shares = shares * ((places >= 0) & (places < old))
        shares /= shares.sum(0)
    pairs = zip(places, shares, strict=True)
    return sum(
        x.take(place, axis, mode="clip") * along(share, axis, x.ndim) for place, share in pairs
    )


def resize(layer, x, shape=None):
    if shape is None:
        shape = np.float32(layer.scales) * np.float32(x.shape) if layer.scales else layer.shape
    for axis, size in enumerate(map(int, shape)):
        if size != x.shape[axis]:
            x = _resized_axis(layer, x, axis, size)
    return x


def grid_sample(layer, x, grid):
    """TensorRT documents only the modes, which are PyTorch's, as ONNX's are."""
    mode = layer.interpolation_mode.name.lower()
    padding = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}[layer.sample_mode.name]
    tensor = f"float[{','.join('?' * x.ndim)}]"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        sample ({tensor} x, {tensor} grid) => ({tensor} y) {{
            y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={layer.align_corners:d}>(x, grid)
        }}""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": x, "grid": grid})[0]


LAYERS = {
    "CONVOLUTION": convolution,
    "DECONVOLUTION": deconvolution,
    "GRID_SAMPLE": grid_sample,
    "LRN": local_response,
    "POOLING": pooling,
    "RESIZE": resize,
}
