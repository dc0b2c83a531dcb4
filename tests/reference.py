"""The root operators in plain NumPy and float64, on NHWC images."""

import itertools

import numpy as np


def taps(x, kernel, stride, padding, dilation, fill=0.0):
    """Yields (r, s, the pixels that this position of the kernel sees)."""
    top, left, bottom, right = padding
    x = np.pad(x.astype(np.float64), [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    height, width = (x.shape[i + 1] - (kernel[i] - 1) * dilation[i] for i in (0, 1))
    for r, s in itertools.product(*map(range, kernel)):
        y0, x0 = r * dilation[0], s * dilation[1]
        yield r, s, x[:, y0 : y0 + height : stride[0], x0 : x0 + width : stride[1]]


def conv2d(x, w, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    grouped = w.reshape(groups, -1, *w.shape[1:])
    total = sum(
        np.einsum("nhwgc,goc->nhwgo", pixels.reshape(*pixels.shape[:3], groups, -1), grouped[:, :, r, s])
        for r, s, pixels in taps(x, w.shape[1:3], stride, padding, dilation)
    )
    return total.reshape(*total.shape[:3], -1)


def conv2d_transpose(x, w, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1, output_padding=(0, 0)):
    batch, height, width, _ = x.shape
    reach = [(x.shape[i + 1] - 1) * stride[i] + 1 for i in (0, 1)]
    size = [reach[i] + (w.shape[i + 1] - 1) * dilation[i] + output_padding[i] for i in (0, 1)]
    y = np.zeros((batch, *size, groups * w.shape[3]))
    pixels, grouped = (
        x.reshape(batch, height, width, groups, -1).astype(np.float64),
        w.reshape(groups, -1, *w.shape[1:]),
    )
    for r, s in itertools.product(*map(range, w.shape[1:3])):
        part = np.einsum("nhwgc,gco->nhwgo", pixels, grouped[:, :, r, s]).reshape(batch, height, width, -1)
        y0, x0 = r * dilation[0], s * dilation[1]
        y[:, y0 : y0 + reach[0] : stride[0], x0 : x0 + reach[1] : stride[1]] += part
    return y[:, padding[0] : size[0] - padding[2], padding[1] : size[1] - padding[3]]


def pool2d(x, kind, kernel, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), count_padding=False):
    def windows(image, fill):
        return np.stack([pixels for _, _, pixels in taps(image, kernel, stride, padding, dilation, fill)])

    if kind == "max":
        return windows(x, -np.inf).max(0)
    return windows(x, 0.0).sum(0) / windows(np.ones_like(x), float(count_padding)).sum(0)
