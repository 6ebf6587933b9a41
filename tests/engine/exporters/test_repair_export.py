"""Each input repair in ONNX Runtime, against Fissure's own and against libjpeg."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

from fissure.engine.core.progress import finish
from fissure.engine.exporters import onnx as exporter
from fissure.engine.models.input_transforms import ops, total_variation
from fissure.engine.models.input_transforms.jpeg import traceable_jpeg
from fissure.engine.models.input_transforms.settings import Crops, Deflection, Jpeg, TotalVariation
from tests.engine.methods.attacks.harness import grid_images, seeded
from tests.engine.methods.defences.test_input_transforms import defended


def answers(content, images, times):
    session = onnxruntime.InferenceSession(content)
    return [session.run(None, {"images": images.numpy()})[0] for _ in range(times)]


@pytest.mark.parametrize("quality", [5, 75, 100])
@pytest.mark.parametrize("shape", [(3, 32, 32), (3, 19, 37), (3, 20, 12), (3, 3, 4), (1, 9, 13)])
def test_jpeg_in_tensors_gives_the_pixels_of_libjpeg(shape, quality):
    smooth = F.interpolate(grid_images(2, (shape[0], 3, 3)), shape[1:], mode="bilinear")
    images = torch.cat([grid_images(2, shape), smooth])
    assert torch.equal(traceable_jpeg(images, quality), ops.jpeg(images, quality))


def test_deflections_that_feed_one_another_need_no_loop():
    images, chances = grid_images(3, (3, 4, 5)), torch.rand(3, 200, 5, generator=seeded()).double()
    looped = ops.deflected(images, 2, chances)
    assert torch.equal(ops.traceable_deflected(images, 2, chances), looped)


def test_jpeg_goes_in_front_of_the_model():
    model, images = defended(Jpeg(40)), grid_images(5, (3, 9, 13))
    (found,) = answers(finish(exporter.to_onnx(model, images[:2])), images, 1)
    np.testing.assert_allclose(found, model.network(ops.jpeg(images, 40)), atol=1e-4)


@pytest.mark.parametrize(
    "repair", [Crops(3, 0.7), TotalVariation(0.5, 0.03), Deflection(60, 2, 0.04)], ids=str
)
def test_a_random_repair_draws_afresh_and_as_fissure_does_on_average(repair, monkeypatch):
    monkeypatch.setattr(total_variation, "_STEPS", 4)  # each is written out, which takes time
    model, images = defended(repair), grid_images(3, (3, 9, 13))
    onnxruntime.set_seed(0)
    content = finish(exporter.to_onnx(model, images))
    first, second = answers(content, images[:1].repeat(200, 1, 1, 1), 2)
    assert not np.allclose(first, second)
    # One level in one value leaves the image much the same, and gives Fissure another draw.
    nudged = images[:1].repeat(200, 1, 1, 1)
    nudged.flatten(1).diagonal().sub_(0.5).mul_(0.98).add_(0.5)
    own = model.logits(nudged).numpy()
    assert (np.abs(first.mean(0) - own.mean(0)) < 0.4 * own.std(0)).all()
    np.testing.assert_allclose(first.std(0), own.std(0), rtol=0.4)
