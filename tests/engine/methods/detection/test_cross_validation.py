"""With too few images to set any aside, none is judged by a detector that was fitted on it."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection.base import fitted_detector
from fissure.engine.methods.detection.cross_validation import FOLD, Folds
from fissure.engine.methods.detection.mutation.detector import label_changes
from fissure.engine.methods.detection.mutation.kernel_density import fit_density, refit_density
from fissure.engine.methods.detection.mutation.sprt import Sprt
from tests.engine.importers.architecture.support import pixels
from tests.engine.methods.defences.driving import run, run_in_pieces
from tests.support import CPU, demo_project, draws_for

BRIEF = {"attacks": "fgsm", "knowing_images": 0}


def project_of(folder, images, labels):
    np.savez(folder / "few.npz", images=images, labels=labels)
    return demo_project(folder / "few.npz")


@pytest.fixture(scope="module")
def few(digits, tmp_path_factory):
    """Twenty digits, which the model all gets right."""
    return project_of(tmp_path_factory.mktemp("few"), digits[0][:20], digits[1][:20])


def finished(few, name, **settings):
    project, inputs = few[0].scratch(), few[1]
    done, result = run(project, inputs, name, **settings)
    job = Job(project, project.run_info(done), CPU)
    return job, result.summary


def above_the_other_folds(scores, benign, folds, benign_folds):
    """Under 19 images, the threshold for 5% is the highest of their scores."""
    return [s > benign[benign_folds != fold].max() for s, fold in zip(scores, folds, strict=True)]


def test_squeezing_flags_by_the_other_folds_alone(few):
    job, summary = finished(few, "feature-squeezing", **BRIEF)
    benign, attacked = job.stage("unchanged"), job.stage("set-1")
    assert benign["correct"].all() and np.bincount(benign[FOLD]).tolist() == [0, 4, 4, 4, 4, 4]
    assert (attacked[FOLD] == benign[FOLD][benign.source.argsort()][attacked.source]).all()
    for images in (benign, attacked):
        expected = above_the_other_folds(
            images["score"], benign["score"], images[FOLD], benign[FOLD]
        )
        assert images["flagged"].tolist() == expected
    # Its own threshold would flag none of them.
    assert summary["false_alarm_rate"] > 0 and summary["threshold"] == benign["score"].max()


def test_the_matrix_and_a_stopped_run_give_the_same_verdicts(few):
    _, summary = finished(few, "feature-squeezing", **BRIEF)
    _, stopped = run_in_pieces(few[0].scratch(), few[1], "feature-squeezing", 5, **BRIEF)
    assert stopped.summary == summary
    _, matrix = finished(few, "defence-matrix", defences="feature-squeezing", knowing_images=0)
    benign = matrix["defences"]["feature-squeezing"]["sets"]["Benign"]
    assert benign["images"] - benign["handled"] == round(20 * summary["false_alarm_rate"])


@pytest.mark.parametrize(("stage", "claimed"), [("unchanged-cases", True), ("unchanged", False)])
def test_a_run_that_was_begun_without_folds_goes_on(few, stage, claimed, monkeypatch):
    project = few[0].scratch()
    begun = runner.start(project, "feature-squeezing", BRIEF, few[1], largest_shard=4)
    with monkeypatch.context() as patch, closing(runner.execute(project, begun, CPU)) as work:
        patch.setattr(Folds, "marked", lambda _, images: images)
        while not project.records.under(f"runs/{begun}/stages/{stage}/shards"):
            next(work)
    result = finish(runner.execute(project, begun, CPU))
    assert result.summary["benign"] == 20
    assert ("cross-validation" in str(result.blocks)) == claimed


def test_no_image_is_its_own_neighbour(few):
    settings = {"count": 8, "passes": 4}
    job, _ = finished(few, "combined-detect", **settings, **BRIEF)
    benign = job.stage("unchanged")
    whole, _ = finish(fitted_detector(job, "combined-detect", settings))
    images = job.tensors(benign)[0]
    own = finish(whole.examine(images, draws_for(images)))
    assert (benign["feature_distance"] > own["feature_distance"]).all()


def test_the_binary_classifier_learns_from_neither_an_image_nor_its_attacks(few):
    settings = {"trained_on": "deepfool", "examples": 20}
    job, summary = finished(few, "binary-classifier", **settings, **BRIEF)
    benign = job.stage("unchanged")
    _, refit = finish(fitted_detector(job, "binary-classifier", settings))
    fold = benign.take(benign[FOLD] == 2)
    without = finish(refit(tuple(fold.source.tolist())))
    assert summary["examples"] == {"benign": 20, "adversarial": 20}
    assert (without.examples.benign, without.examples.adversarial) == (16, 16)
    images = job.tensors(fold)[0]
    assert np.allclose(finish(without.examine(images, draws_for(images)))["score"], fold["score"])


def test_mutation_and_its_baselines_are_calibrated_on_the_other_folds(few):
    job, _ = finished(few, "mutation-detect", count=60, copies=8, **BRIEF)
    benign = job.stage("unchanged")
    whole, refit = finish(fitted_detector(job, "mutation-detect", {}))
    doubt, folds = 1 - benign["pcs"], benign[FOLD]
    assert benign["pcs_flagged"].tolist() == above_the_other_folds(doubt, doubt, folds, folds)
    assert (benign["flagged"] == (benign["highest_rho"] >= 1)).all()
    out = folds == 1
    left_out, images = tuple(benign.source[out].tolist()), job.tensors(benign)[0]
    without = finish(refit(left_out))
    changed = finish(label_changes(without.pool, images))[1]
    assert np.allclose(changed[out].mean(1), benign["lcr"][out])
    # A mutant must get 15 of the other 16 right, and may do as it likes with these 4.
    assert changed[~out].sum(0).max() == 1 and changed.sum(0).max() > 2
    assert finish(label_changes(whole.pool, images))[1].sum(0).max() == 2
    others = changed[~out].mean(1)
    normal = max(others.mean() + 2.58 * others.std() / 4, 1 / 60)
    assert without.test.threshold == pytest.approx(normal)
    density = finish(fit_density(job))
    fewer = finish(refit_density(job, density, left_out))
    assert (len(density.vectors), len(fewer.vectors)) == (10, 8) and fewer.fitted != density.fitted


def test_a_test_is_scaled_no_further_than_is_possible():
    test = Sprt.above(0.1, rho=4)
    assert test.scaled(2) == Sprt.above(0.2, rho=4)
    assert test.scaled(3).possible and not Sprt.above(0.3, rho=4).possible


def test_copies_share_a_fold_and_other_images_have_none(digits, tmp_path):
    rows = [0, 1, 0, 2, 1, 0]
    project, inputs = project_of(tmp_path, digits[0][rows], digits[1][rows])
    job, _ = finished((project, inputs), "feature-squeezing", **BRIEF)
    benign, folds = job.stage("unchanged"), finish(Folds.of(job))
    assert benign[FOLD][benign.source.argsort()].tolist() == [1, 2, 1, 3, 2, 1]
    assert FOLD not in folds.marked(dataclasses.replace(benign, data="other")).columns


def test_copies_do_not_lower_the_threshold(digits, tmp_path):
    copied = project_of(tmp_path, *(np.concatenate([part[:30]] * 5) for part in digits))
    job, _ = finished(copied, "feature-squeezing", **BRIEF)
    detector, _ = finish(fitted_detector(job, "combined-detect", {"count": 20, "passes": 5}))
    fresh = pixels(digits[0][30:130])
    flagged = finish(detector.examine(fresh, draws_for(fresh)))["flagged"]
    assert flagged.mean() <= 0.15, "5% are asked for, and an image's own copies lie nearest to it"


def test_the_image_that_set_the_threshold_is_not_flagged_by_rounding(few):
    job, _ = finished(few, "feature-squeezing", **BRIEF)
    detector, _ = finish(fitted_detector(job, "feature-squeezing", {}))
    rounded = dataclasses.replace(detector, threshold=detector.threshold * (1 - 1e-6))
    images = job.tensors(job.stage("unchanged"))[0]
    assert not finish(rounded.examine(images, draws_for(images)))["flagged"].any()


def test_with_images_set_aside_there_are_no_folds(digits_file):
    project, inputs = demo_project(digits_file, limit=4)
    job, _ = finished((project, inputs), "feature-squeezing", **BRIEF)
    assert FOLD not in job.stage("unchanged").columns
