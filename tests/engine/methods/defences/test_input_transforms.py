"""The repairs against independent answers, and what attacks need of them."""

import cv2
import msgspec
import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torchvision.transforms.functional import resized_crop

from fissure.engine.models.classifier import Classifier
from fissure.engine.models.input_transforms import ops
from fissure.engine.models.input_transforms.apply import transformed
from fissure.engine.models.input_transforms.settings import (
    BitDepthReduction,
    Crops,
    Deflection,
    InputTransform,
    Jpeg,
    TotalVariation,
)
from fissure.engine.models.input_transforms.total_variation import minimise_total_variation
from tests.engine.methods.attacks.harness import classifier, grid_images, linear, seeded

RANDOM = [Crops(3, 0.7), TotalVariation(0.5, 0.03), Deflection(20, 2, 0.04)]
every_repair = pytest.mark.parametrize("repair", [Jpeg(75), BitDepthReduction(3), *RANDOM], ids=str)


def defended(repair, shape=(3, 9, 13)):
    plain = classifier(linear(shape, 4), shape, 4)
    return Classifier(plain.network, msgspec.structs.replace(plain.info, repair=repair))


def test_bit_depth_worked_example():
    values = torch.tensor([0.2, 0.6])
    assert ops.reduce_bits(values, 5).tolist() == pytest.approx([0.193548, 0.612903], abs=1e-5)
    assert ops.reduce_bits(values, 1).tolist() == [0, 1]


def test_jpeg_agrees_with_opencv():
    image = grid_images(1, (3, 24, 40))
    bgr = ops.as_levels(image)[0].transpose(1, 2, 0)[..., ::-1]
    file = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 60])[1]
    theirs = cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1].transpose(2, 0, 1)
    assert np.abs(ops.jpeg(image, 60)[0].numpy() * 255 - theirs).mean() < 0.5
    assert (ops.jpeg(image, 60) - image).abs().mean() > 0.05


def test_crops_agree_with_torchvision():
    images, corners = grid_images(2, (3, 9, 13)), [[0, 5], [4, 1]]
    theirs = [
        resized_crop(image, *corner, 5, 8, [9, 13], antialias=False)
        for image, corner in zip(images, corners, strict=True)
    ]
    ours = ops.cropped(images, (5, 8), torch.tensor(corners))
    torch.testing.assert_close(ours, torch.stack(theirs))


def test_total_variation_reaches_the_minimum_that_scipy_finds(digits):
    image = digits[0][0, 6:12, 8:16] / 255
    kept = np.random.default_rng(0).random(image.shape) > 0.5

    def cost(values):
        u = values.reshape(image.shape)
        down, across = np.diff(u, axis=0, append=u[-1:]), np.diff(u, axis=1, append=u[:, -1:])
        variation = np.sqrt(down**2 + across**2 + 1e-8).sum()
        return (kept * (u - image) ** 2).sum() / 2 + 0.03 * variation

    least = minimize(cost, image.ravel(), method="L-BFGS-B", options={"maxfun": 8000}).fun
    ours = minimise_total_variation(*(torch.tensor(a)[None, None] for a in (image, kept)), 0.03)
    assert cost(ours.numpy()) < 1.01 * least < 0.9 * cost(image)


def test_total_variation_s_gradient_is_near_the_finite_differences(digits):
    image = torch.tensor(digits[0][0, 6:14, 8:18] / 300 + 0.05)[None, None]
    image = image + 0.05 * torch.rand(image.shape, generator=seeded())
    kept = torch.rand(image.shape, generator=seeded(1)) > 0.5
    wanted = torch.randn(image.shape, generator=seeded(2)).double()
    nudges = 0.02 * torch.eye(80).view(80, 1, 8, 10)
    up, down = (minimise_total_variation(image + n, kept, 0.03) for n in (nudges, -nudges))
    expected = ((up - down) * wanted).sum((1, 2, 3)) / 0.04
    leaf = image.clone().requires_grad_()
    (ours,) = torch.autograd.grad((minimise_total_variation(leaf, kept, 0.03) * wanted).sum(), leaf)
    agreement = [torch.cosine_similarity(g.flatten(), expected, 0) for g in (ours, wanted)]
    assert agreement[0] > max(0.7, agreement[1] + 0.15)  # the second is that of the identity


def test_deflection_equals_overwriting_one_value_at_a_time():
    images, chances = grid_images(2, (3, 5, 8)), np.random.default_rng(0).random((2, 200, 5))
    expected = images.clone()
    for image, draws in zip(expected, chances, strict=True):
        for channel, row, column, down, across in draws:
            c, y, x = int(3 * channel), int(5 * row), int(8 * column)
            rows = [r for r in range(5) if abs(r - y) <= 2]
            columns = [k for k in range(8) if abs(k - x) <= 2]
            image[c, y, x] = image[
                c, rows[int(down * len(rows))], columns[int(across * len(columns))]
            ]
    assert torch.equal(ops.deflected(images, 2, torch.from_numpy(chances)), expected)


def test_wavelet_denoising_agrees_with_scikit_image():
    """The values are from denoise_wavelet(sigma=0.1, rescale_sigma=False) of its version 0.26."""
    image = (np.arange(33 * 47).reshape(33, 47) ** 2 % 251) / 502 + np.linspace(0, 0.5, 47)
    grey = torch.tensor(image)[None, None]
    ours = ops.wavelet_denoised(grey, 0.1)
    expected = [0.088096, 0.367973, 0.648734, 0.632077]
    assert ours[0, 0, [0, 7, 16, 32], [0, 20, 46, 45]].tolist() == pytest.approx(expected, abs=1e-6)
    in_colour = ops.wavelet_denoised(grey.repeat(1, 3, 1, 1), 0.1)
    torch.testing.assert_close(in_colour, ours.repeat(1, 3, 1, 1))
    colourful = grid_images(1, (3, 8, 8))
    assert (ops.wavelet_denoised(colourful, 1e-4) - colourful).abs().max() < 1e-4


@every_repair
def test_the_answer_depends_on_the_image_alone(repair):
    model, images = defended(repair), grid_images(7, (3, 9, 13))
    together = model.logits(images)
    torch.testing.assert_close(torch.cat([model.logits(one[None]) for one in images]), together)
    torch.testing.assert_close(model.logits(images.flip(0)).flip(0), together)
    with torch.device("meta"):  # and nothing is made off the images' device
        leaf = images.clone().requires_grad_()
        tracked = model(leaf)
        (gradient,) = torch.autograd.grad(tracked[:, 0].sum(), leaf)
    torch.testing.assert_close(tracked.detach(), together, atol=1e-4, rtol=1e-4)  # other kernels
    assert gradient.flatten(1).any(1).all() and gradient.isfinite().all()


@every_repair
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 17), (4, 6, 6)])
def test_any_shape_of_image_stays_an_image(repair, shape):
    result = transformed(repair, grid_images(2, shape))
    assert result.shape == (2, *shape) and result.min() >= 0 and result.max() <= 1 + 1e-6


@pytest.mark.parametrize("repair", RANDOM, ids=str)
def test_draws_differ_with_the_seed_and_the_draw(repair):
    images = grid_images(4, (3, 9, 13))
    first, second = transformed(repair, images, 2).split(4)
    assert torch.equal(first, transformed(repair, images)) and not torch.equal(first, second)
    assert not torch.equal(first, transformed(msgspec.structs.replace(repair, seed=1), images))


def test_the_gradient_is_the_mean_over_draws():
    repair = Deflection(60, 2, 0)
    model, leaf = defended(repair), torch.rand(2, 3, 9, 13, generator=seeded()).requires_grad_()
    (ours,) = torch.autograd.grad(model(leaf)[:, 0].sum(), leaf)
    draws = model.network(transformed(repair, leaf, 4))[:, 0].view(4, 2)
    each = [torch.autograd.grad(draw.sum(), leaf, retain_graph=True)[0] for draw in draws]
    torch.testing.assert_close(ours, torch.stack(each).mean(0))
    assert not torch.allclose(ours, each[0])


def test_crops_average_probabilities_and_shrink_the_batch():
    model, images = defended(Crops(3, 0.7)), grid_images(2, (3, 9, 13))
    each = model.network(transformed(model.info.repair, images, 3)).softmax(1).view(3, 2, 4)
    torch.testing.assert_close(model.logits(images).softmax(1), each.mean(0))
    assert defended(Crops(30, 0.4), (3, 224, 224)).batch_size == 1


@pytest.mark.parametrize(
    "stored", ['{"kind":"crops","count":1000000000,"side":0.5}', '{"kind":"exec","code":"1"}']
)
def test_a_file_cannot_ask_for_more_than_the_settings_allow(stored):
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(stored, type=InputTransform)
