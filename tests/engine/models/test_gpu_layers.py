"""The layers that take another way on a GPU, against torch's own on the CPU."""

import pytest
import torch
from torch import nn

from fissure.engine.models.layers import LAYERS
from tests.pretend_gpu import PretendGpu

SIZES = [1, 3, (7, 5), (None, 4), (10, 13)]
UNREPEATABLE = ("adaptive_avg_pool2d", "adaptive_max_pool2d", "interpolate", "pad")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((f"Adaptive{kind}Pool2d", {"output_size": n}) for kind in ("Avg", "Max") for n in SIZES),
        ("Upsample", {"size": (9, 4), "mode": "bilinear"}),
        ("Upsample", {"size": 11, "mode": "bicubic", "align_corners": True}),
        ("Upsample", {"scale_factor": (1.5, 0.7), "mode": "bilinear"}),
        ("Pad", {"pad": (2, 0, 1, 3), "mode": "reflect"}),
        ("Pad", {"pad": (0, 2, 3, 1), "mode": "replicate"}),
    ],
)
def test_values_and_gradients_are_torchs_own(name, settings):
    images = torch.randn(2, 3, 7, 5, generator=torch.Generator().manual_seed(0))

    def both_ways(layer, leaf):
        made = layer(leaf.requires_grad_())
        return made.cpu(), torch.autograd.grad(made.sin().sum(), leaf)[0].cpu()

    with PretendGpu("mps", lacks=UNREPEATABLE) as gpu:
        found = both_ways(LAYERS[name](**settings), images.to(gpu.device))
    own = getattr(nn, name, LAYERS[name])(**settings)
    torch.testing.assert_close(found, both_ways(own, images))
