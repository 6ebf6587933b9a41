import numpy as np
import pytest
import torch

import fissure
from fissure.engine.core.progress import finish
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.jobs import runner
from fissure.engine.methods.training.augment import augmented
from fissure.engine.models.architectures import ARCHITECTURES
from tests.engine.methods.coverage.support import training_digits
from tests.support import CPU, demo_project


def weights(project, run):
    return project.load_model(project.model_of_run(run)).state_dict()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_learns_to_tell_red_from_blue(arch):
    random = np.random.default_rng(0)
    labels = np.arange(16) % 2
    side = 8 if arch in ("googlenet", "nin", "net1") else 16
    images = random.integers(0, 100, (16, side, side, 3), dtype=np.uint8)
    images[labels == 0, ..., 0] += 150
    images[labels == 1, ..., 2] += 150
    settings = {"epochs": 10, "batch_size": 16, "augment": "none", "optimiser": "adam"}
    data = fissure.load_data(images, labels)
    run = fissure.run("train", train_data=data, arch=arch, learning_rate=2e-4, **settings)
    losses = run._project.result(run.id).blocks[2].series[0].y
    assert min(losses[-3:]) < 0.8 * losses[0]


@pytest.mark.parametrize("arch", ["lenet5", "resnet20"])
def test_training_stopped_again_and_again_ends_with_the_same_weights(arch, digits, digits_file):
    images, labels = training_digits(49)
    small = images[:, ::2, ::2] if arch == "resnet20" else images
    training = from_arrays("few", small, labels, "training")
    project, inputs = demo_project(digits_file, train_data=training, limit=4)
    settings = {"arch": arch, "epochs": 2, "batch_size": 16}
    unbroken, broken = (runner.start(project, "train", settings, inputs) for _ in range(2))
    expected = finish(runner.execute(project, unbroken, CPU))
    for stops in range(1, 30):
        work = runner.execute(project, broken, CPU)
        for _ in range(stops):
            next(work, None)
        work.close()
    assert project.run_info(broken).complete
    torch.testing.assert_close(weights(project, broken), weights(project, unbroken), rtol=0, atol=0)
    assert project.result(broken).blocks[:2] == expected.blocks[:2]


def test_divergence_is_a_message(digits):
    with pytest.raises(fissure.UserError, match="lower learning rate"):
        data = fissure.load_data(digits[0][:16, ::4, ::4], digits[1][:16])
        fissure.run(
            "train", train_data=data, arch="nin", optimiser="adam", learning_rate=100, epochs=10
        )


def test_a_shift_moves_whole_pixels_and_a_flip_mirrors():
    images = torch.zeros(200, 1, 16, 24)
    images[:, 0, 8, 5] = 1
    for kind, columns in (
        ("shift", {*range(2, 9)}),
        ("flip-shift", {*range(2, 9), *range(15, 22)}),
    ):
        moved = augmented(images, kind, torch.Generator().manual_seed(0))
        assert moved.amax((1, 2, 3)).min() > 0.999
        assert set(moved.sum((1, 2)).argmax(1).tolist()) == columns


def test_net1_survives_its_papers_learning_rate(digits):
    train, test = (
        fissure.load_data(*(part[rows] for part in digits))
        for rows in np.split(np.arange(400), [320])
    )
    run = fissure.run("train", data=test, train_data=train, arch="net1", batch_size=64, epochs=8)
    assert run.summary["accuracy"] > 0.4


def test_a_training_that_the_clock_cut_short_opens_by_saying_so(digits):
    test, train = (fissure.load_data(digits[0][r], digits[1][r]) for r in (slice(9), slice(9, 40)))
    hurried = fissure.run("train", data=test, train_data=train, epochs=10_000, minutes=0.01)
    in_time = fissure.run("train", data=test, train_data=train, epochs=1, minutes=10)
    openings = (run._project.result(run.id).blocks[0].text for run in (hurried, in_time))
    assert [text.startswith("Time ran out") for text in openings] == [True, False]
