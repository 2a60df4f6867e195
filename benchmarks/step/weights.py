"""A trainer's FP32 master weights, which take one step at a time."""

from argparse import Namespace

import torch

from speed.models import Model, expert_shapes, placed, real_shapes, shapes_of_7b, tiled

_NOISE = 1.5e-7  # It changes about 0.7% of the BF16 weights.
_WINDOW = 1 << 27


class Masters:
    """A trace's weights, tiled if a size is given, or with no trace Gaussian ones."""

    def __init__(self, options: Namespace) -> None:
        size = (options.gigabytes or 0) * 1e9
        shapes = shapes_of_7b(size) if size else real_shapes(options.trace)
        if options.tensors:
            shapes = expert_shapes(sum(t.weights for t in placed(shapes)), options.tensors)
        spans = list(placed(shapes))
        self.flat = torch.empty(sum(each.weights for each in spans), device=options.device)
        self.size = 2 * len(self.flat)
        self.tensors = {
            each.name: self.flat[each.offset // 2 :][: each.weights].view(each.shape)
            for each in spans
        }
        self._model = options.trace and Model(options.trace, 0, shapes)
        if self._model:
            self._copy_tiles()
        else:
            torch.manual_seed(0)
            self.flat.normal_(0, 0.02)

    def advance(self) -> None:
        if self._model:
            self._model.advance()
            self._copy_tiles()
        else:
            for window in self.flat.split(_WINDOW):
                window.add_(torch.randn_like(window), alpha=_NOISE)

    def _copy_tiles(self) -> None:
        at = 0
        for part in tiled(self._model.tile, 0, len(self.flat)):
            self.flat[at : at + part.size] = torch.from_numpy(part).view(torch.bfloat16)
            at += part.size
