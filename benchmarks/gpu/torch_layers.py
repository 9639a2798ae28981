"""The layers of `architectures` in PyTorch, each by the function that its own module calls."""

import torch
from architectures import Weights
from torch.nn import functional


class TorchLayers:
    add, relu, relu6, gelu = map(staticmethod, (torch.add, torch.relu, functional.relu6, functional.gelu))
    sigmoid = staticmethod(torch.sigmoid)

    def __init__(self, device, memory_format):
        self._device, self._format, self._weights = device, memory_format, Weights()

    def _held(self, x):
        # Autocast keeps its narrow copy only of a leaf that requires gradients.
        held = torch.from_numpy(x.copy()).to(self._device)
        return torch.nn.Parameter(held.contiguous(memory_format=self._format) if x.ndim == 4 else held)

    def image(self, x):
        return x.permute(0, 3, 1, 2).contiguous(memory_format=self._format)

    def channels_last(self, x):
        return x.permute(0, 2, 3, 1)

    def conv(self, before, after, size, stride):
        w = self._held(self._weights.kernel(size, size, before, after).transpose(3, 2, 0, 1))
        return lambda x: functional.conv2d(x, w, None, stride, size // 2)

    def depthwise(self, channels, size, stride):
        w = self._held(self._weights.kernel(size, size, channels).transpose(2, 0, 1)[:, None])
        return lambda x: functional.conv2d(x, w, None, stride, size // 2, groups=channels)

    def upsampling_conv(self, before, after):
        w = self._held(self._weights.kernel(2, 2, after, before).transpose(3, 2, 0, 1))
        return lambda x: functional.conv_transpose2d(x, w, None, 2)

    def batch_norm(self, channels):
        scale, offset, mean, variance = (self._held(x).detach() for x in self._weights.statistics(channels))
        return lambda x: functional.batch_norm(x, mean, variance, scale, offset, eps=1e-3)

    def max_pool(self, size, stride, padding):
        return lambda x: functional.max_pool2d(x, size, stride, padding)

    def mean_of_pixels(self, x):
        return x.mean((2, 3))

    def dense(self, before, after):
        w, bias = self._held(self._weights.kernel(before, after).T), self._held(self._weights.normal(after))
        return lambda x: functional.linear(x, w, bias)

    def embedding(self, rows, width):
        table = self._held(self._weights.normal(rows, width))
        return lambda ids: functional.embedding(ids, table)

    def add_positions(self, longest, width):
        table = self._held(self._weights.normal(longest, width))
        return lambda x: x + table[: x.shape[1]]

    def layer_norm(self, width):
        scale, offset = (self._held(self._weights.normal(width, mean=mean)) for mean in (1, 0))
        return lambda x: functional.layer_norm(x, (width,), scale, offset, 1e-12)

    def attention(self, width, heads):
        def attend(query, key, value, mask):
            parts = [x.unflatten(2, (heads, width // heads)).transpose(1, 2) for x in (query, key, value)]
            mixed = functional.scaled_dot_product_attention(*parts, mask[:, None, None].bool())
            return mixed.transpose(1, 2).flatten(2)

        return attend

    def unit_mean(self, x, mask):
        mask = mask[..., None].float()
        return functional.normalize((x * mask).sum(1) / mask.sum(1))

    def columns(self, x, count):
        return x.unbind(1)

    def concat(self, parts):
        return torch.cat(parts, 1)

    def row_sum(self, x):
        return x.sum(1, keepdim=True)

    def pairwise_products(self, count, width):
        def products(x):
            x = x.unflatten(1, (count, width))
            return 0.5 * (x.sum(1).square() - x.square().sum(1))

        return products
