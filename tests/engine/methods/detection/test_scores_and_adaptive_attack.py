"""The pieces of the detectors, each against something that owes nothing to it."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.neighbors import NearestNeighbors

from fissure.engine.core.progress import finish, within
from fissure.engine.jobs.context import Batch
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.detection.adaptive_attack import adaptive_attack
from fissure.engine.methods.detection.calibration import threshold_for
from fissure.engine.methods.detection.features import FeatureDistance
from fissure.engine.methods.detection.mahalanobis import MahalanobisScore, held_out_scores
from fissure.engine.methods.detection.non_local_means import NonLocalMeans
from fissure.engine.methods.detection.squeezers import median_2x2
from fissure.engine.models.input_transforms.ops import reduce_bits
from tests.engine.methods.attacks.harness import grid_images, seeded, small_case
from tests.support import draws_for


def test_the_squeezers_give_the_worked_examples():
    squeezed = median_2x2(torch.tensor([[[[0.1, 0.2], [0.3, 0.4]]]]))
    assert squeezed.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3, 0.3])
    values = torch.tensor([0.2, 0.6])
    assert reduce_bits(values, 5).tolist() == pytest.approx([0.193548, 0.612903], abs=1e-5)
    assert reduce_bits(values, 1).tolist() == [0, 1]


def test_the_median_is_scipys():
    images = grid_images(3, (3, 7, 5))
    expected = ndimage.median_filter(images.numpy(), (1, 1, 2, 2), mode="reflect")
    assert np.array_equal(median_2x2(images), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_non_local_means_for_onnx_is_opencvs_to_the_last_bit(channels):
    random = torch.Generator().manual_seed(0)
    colours = torch.rand(20, channels, 1, 1, generator=random)
    images = (colours + 0.01 * torch.randn(20, channels, 9, 12, generator=random)).clamp(0, 1)
    for squeezer in (NonLocalMeans(13, 2), NonLocalMeans(11, 4)):
        assert torch.equal(squeezer.traceable(images), squeezer(images))


@pytest.mark.parametrize("channels", [1, 3])
def test_non_local_means_removes_noise_and_keeps_edges_and_colours(channels):
    clean = torch.full((2, channels, 16, 20), 60 / 255)
    clean[:, 0, :, 10:] = 200 / 255
    noisy = clean + grid_images(2, clean.shape[1:], low=-4, high=5)
    smoothed = NonLocalMeans(strength=6)(noisy)
    assert (smoothed - clean).abs().mean() < (noisy - clean).abs().mean() / 2


def test_a_threshold_keeps_its_promise_on_fresh_scores():
    random = np.random.default_rng(0)
    alarms = [1 - threshold_for(random.random(39), 0.05) for _ in range(2000)]
    assert np.mean(alarms) == pytest.approx(0.05, abs=0.003)
    assert threshold_for(np.array([0.3]), 0.05) == 0.3


def test_mahalanobis_sees_both_tails_and_disagreement():
    random = np.random.default_rng(0)
    mahalanobis = MahalanobisScore(
        random.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000), (1, 1)
    )
    usual, high, low, mild, at_odds = mahalanobis(
        np.array([[0, 0], [2, 2], [-2, -2], [1, 1], [1, -1]])
    )
    assert usual < 0.1
    assert [high, low] == pytest.approx([8 + 8 / 1.76] * 2, rel=0.1)
    assert at_odds > 3 * mild


def test_mahalanobis_from_few_images_keeps_its_false_alarms():
    random, weights, alarms = np.random.default_rng(0), (1,) * 5, []
    for _ in range(40):
        benign, fresh = np.split(random.normal(size=(239, 5)), [39])
        threshold = threshold_for(held_out_scores(benign, weights), 0.1)
        alarms.append((MahalanobisScore(benign, weights)(fresh) > threshold).mean())
    assert np.mean(alarms) == pytest.approx(0.1, abs=0.025)


def test_mahalanobis_takes_a_signal_that_never_varies():
    mahalanobis = MahalanobisScore(np.stack([np.zeros(50), np.arange(50)], 1), (1, 1))
    usual, moved = mahalanobis(np.array([[0, 24.5], [0.1, 24.5]]))
    assert usual == pytest.approx(0) and 5 < moved < 20


def test_feature_distance_is_to_the_nearest_of_the_same_answer():
    values, fresh = torch.randn(66, 8, generator=seeded()).split([60, 6])
    answers = torch.arange(60) % 2
    distance = FeatureDistance(values, answers)
    spread = values.std(0, correction=0)
    benign, asked = (
        torch.nn.functional.normalize((v - values.mean(0)) / (spread + spread.mean() / 20))
        for v in (values, fresh)
    )
    odd, every = (NearestNeighbors(n_neighbors=5).fit(rows) for rows in (benign[1::2], benign))
    for answer, expected in ((1, odd), (7, every)):  # no benign image was taken for a 7
        found = distance(fresh, torch.full((6,), answer))
        assert np.allclose(found, expected.kneighbors(asked)[0].mean(1), atol=1e-5)
    assert np.allclose(distance.held_out()[1::2], odd.kneighbors()[0].mean(1), atol=1e-5)


class Watchman:
    """Flags any image whose top row has changed by more than a little."""

    def __init__(self, clean):
        self.clean = clean

    def surrogate_score(self, images, draws):
        return (images - self.clean)[:, :, 0].square().flatten(1).mean(1).sqrt()

    def examine(self, images, draws):
        yield None
        score = self.surrogate_score(images, draws).numpy()
        return {"score": score, "flagged": score > 0.03}


def test_the_adaptive_attack_passes_a_detector_that_catches_plain_pgd():
    case = small_case()
    detector_under_attack, threat_model = Watchman(case.images), ThreatModel("linf", 0.2)
    plain = case.run("pgd", epsilon=0.2, retire=False)
    assert (detector_under_attack.surrogate_score(plain.images, None) > 0.1).all()
    batch = Batch(case.images, case.labels, draws_for(case.images), {})
    with torch.no_grad():
        found = finish(
            within(
                adaptive_attack(case.model, detector_under_attack, threat_model, 90, batch), 0, 1
            )
        )
    images = found["images"]
    assert found["success"].all() and (case.network(images).argmax(1) != case.labels).all()
    assert (detector_under_attack.surrogate_score(images, None) < 0.03).all()
    assert (images - case.images).abs().max() <= 0.2 + 1e-6
    assert torch.equal((images * 255).round() / 255, images)


class BlindToOneClass:
    """Flags every answer but one, and gives no hint of which."""

    def __init__(self, model, unseen):
        self.model, self.unseen = model, unseen

    def surrogate_score(self, images, draws):
        return 0 * images.flatten(1).sum(1)

    def examine(self, images, draws):
        yield None
        flagged = (self.model.logits(images).argmax(1) != self.unseen).numpy()
        return {"score": flagged.astype(float), "flagged": flagged}


def test_further_steps_try_one_wrong_class_after_another():
    case = small_case()
    detector, open_to = BlindToOneClass(case.model, 3), case.labels != 3
    through = []
    for steps in (120, 280):
        batch = Batch(case.images, case.labels, draws_for(case.images), {})
        with torch.device("meta"):
            attack = adaptive_attack(case.model, detector, ThreatModel("linf", 0.5), steps, batch)
            through.append(finish(within(attack, 0, 1))["prediction"][open_to] == 3)
    assert through[1].all() and not through[0].all()


class Slack:
    """Passes an image by chance, so that images leave a round at different steps."""

    def surrogate_score(self, images, draws):
        return (images * draws.uniform(*images.shape[1:])).flatten(1).mean(1)

    def examine(self, images, draws):
        yield None
        score = draws.uniform().numpy()
        return {"score": score, "flagged": score > 0}


def test_an_image_retires_at_the_same_step_alone_as_in_a_batch():
    case = small_case()

    def attacked(rows):
        draws = draws_for(case.images)[rows]
        batch = Batch(case.images[rows], case.labels[rows], draws, {})
        attack = adaptive_attack(
            case.model, Slack(), ThreatModel("linf", 0.2), 60, batch, retire=True
        )
        return finish(within(attack, 0, 1))["images"]

    alone = [attacked(slice(row, row + 1)) for row in range(len(case.images))]
    assert torch.equal(torch.cat(alone), attacked(slice(None)))
