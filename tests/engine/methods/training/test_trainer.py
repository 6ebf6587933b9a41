from itertools import count

import numpy as np
import pytest
import torch

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish, within
from fissure.engine.data.imageset import ImageSet, PixelSource
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.methods.training import trainer
from fissure.engine.methods.training.checkpoints import TrainingState
from fissure.engine.methods.training.datasets import in_memory, joined
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.methods.training.lineage import derived_model
from fissure.engine.methods.training.recipes import TrainingRecipe
from fissure.engine.methods.training.trainer import Diverged, cross_entropy, train
from fissure.engine.methods.training.validation import Validation
from tests.engine.methods.training.bench import accuracy, assert_same_weights

RECIPE = TrainingRecipe("adam", 0.001, 16, 3)


def trained(job, loss=cross_entropy, recipe=RECIPE, **more):
    model = derived_model(job, "test")
    return model, finish(train(job, model, job.imported("training"), recipe, loss, **more))


def test_a_loss_sees_each_row_once_an_epoch_and_how_far_training_has_got(bench):
    job, batches = bench.job(), []
    trained(job, lambda model, batch: batches.append(batch) or cross_entropy(model, batch))
    pixels = torch.from_numpy(job.imported("training").images())
    assert [batch.done for batch in batches] == [step / 9 for step in range(9)]
    assert sorted(torch.cat([batch.rows for batch in batches[3:6]]).tolist()) == [*range(48)]
    assert all(torch.equal(batch.images, pixels[batch.rows]) for batch in batches)


def test_named_trainings_keep_apart_and_an_ended_one_gives_its_weights_back(bench):
    job = bench.job()
    first, _ = trained(job, name="first")
    second, _ = trained(job, recipe=TrainingRecipe("sgd", 0.1, 16, 1), name="second")
    again, _ = trained(job, lambda *_: pytest.fail("it trained again"), name="first")
    assert_same_weights(again, first)
    assert not torch.equal(*(next(model.parameters()) for model in (first, second)))


def test_the_weights_of_the_best_check_are_kept(bench):
    job = bench.job()
    validation = Validation(job.imported("calibration"), score=lambda check: -abs(check.epochs - 2))
    best, history = trained(job, validation=validation)
    two_epochs, _ = trained(job, recipe=TrainingRecipe("adam", 0.001, 16, 2), name="shorter")
    assert [check.epochs for check in history.checks] == [0, 1, 2, 3]
    assert_same_weights(best, two_epochs)
    assert history.checks[2].clean.value == accuracy(best, validation.images)


def test_divergence_goes_back_to_the_weights_that_last_gave_a_sound_loss(bench):
    job, seen = bench.job(), []
    factors = iter([1, 1, 1, 1e30, 1])

    def loss(model, batch):
        seen.append(next(model.parameters()).detach().clone())
        return cross_entropy(model, batch) + (next(factors) - 1)

    model = derived_model(job, "test")
    with pytest.raises(Diverged, match="epoch 2"):
        finish(train(job, model, job.imported("training"), RECIPE, loss))
    assert torch.equal(next(model.parameters()), seen[2])


def test_a_time_limit_hurries_the_schedule_and_outlasts_a_stop(bench, monkeypatch):
    monkeypatch.setattr(trainer, "monotonic", count().__next__)
    job, recipe = bench.job(), TrainingRecipe("adam", 0.001, 16, 1000, peak=0.1, seconds=10)
    work = train(job, derived_model(job, "test"), job.imported("training"), recipe)
    while next(work).fraction < 0.5:
        pass
    work.close()
    _, history = trained(job, recipe=recipe)
    assert history.done == 1 and history.steps <= 11 and 10 <= history.seconds <= 12


def limited(model, most):
    """The model runs out of memory on more images than that."""

    def refuse(_, inputs):
        if len(inputs[0]) > most:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(refuse)
    return model


def test_with_little_memory_parts_of_a_batch_add_up_to_the_same_step(bench):
    def adversary(model, batch):
        yield None
        return batch.images.roll(1, 3) + 0 * model.logits(batch.images).sum()

    job, recipe = bench.job(), TrainingRecipe("sgd", 0.1, 22, 1)  # batches of 22, 22 and 4
    keys = {
        "adversary": adversary,
        "validation": Validation(job.imported("calibration"), ThreatModel("linf", 1)),
    }
    roomy, expected = trained(job, recipe=recipe, name="roomy", **keys)
    cramped = limited(derived_model(job, "test"), 5)
    found = finish(train(job, cramped, job.imported("training"), recipe, **keys))
    torch.testing.assert_close(cramped.state_dict(), roomy.state_dict())
    assert found.checks == expected.checks
    assert np.allclose(found.losses, expected.losses, atol=1e-6)


def test_with_no_memory_at_all_the_training_so_far_is_kept(bench):
    def loss(model, batch):
        if batch.done > 0.5:
            raise MemoryError
        return cross_entropy(model, batch)

    job, batches = bench.job(), []
    with pytest.raises(UserError, match="resume the run"):
        trained(job, loss)
    resumed, _ = trained(job, lambda *given: batches.append(1) or cross_entropy(*given))
    assert len(batches) == 4
    assert_same_weights(resumed, trained(job, name="unbroken")[0])


def test_sets_of_bytes_and_of_floats_are_joined_without_loss():
    def images(pixels, positions):
        bank, positions = PixelSource("", (1, 2, 2), pixels.__getitem__), np.array(positions)
        return ImageSet("set", "1", bank, positions, positions, positions)

    random = np.random.default_rng(0)
    parts = [
        images(random.integers(256, size=(4, 1, 2, 2), dtype=np.uint8), [3, 0]),
        images(random.random((3, 1, 2, 2), np.float32), [1, 2, 0]),
    ]
    expected, rows = np.concatenate([part.images() for part in parts]), np.array([4, 0, 2, 1])
    for whole in (joined(parts), finish(within(in_memory(joined(parts)), 0, 1))):
        assert np.array_equal(whole.take(rows).images(), expected[rows])
        assert whole.take(rows).labels.tolist() == [0, 3, 1, 0]


def test_restored_moments_are_laid_out_like_their_weights(bench):
    """Otherwise a resumed training rounds differently, as it does on Windows."""
    job = bench.job()

    def fresh():
        model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        optimiser = torch.optim.Adam(model.parameters())
        return TrainingState(job, "", model, optimiser, TrainingHistory(), {}, {})

    saved, restored = fresh(), fresh()
    saved.model(torch.ones(1, 3, 4, 4)).sum().backward()
    saved.optimiser.step()
    saved.save()
    restored.restore()
    before, after = (s.optimiser.state[s.model.weight]["exp_avg"] for s in (saved, restored))
    assert torch.equal(before, after) and before.stride() == after.stride()
