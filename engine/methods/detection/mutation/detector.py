"""The detector of Wang et al.: mutants change their answer more often for an adversarial image."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work, within
from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection.base import LeftOut
from fissure.engine.methods.detection.calibration import batches, benign_calibration, outside
from fissure.engine.methods.detection.mutation.guard import run_and_poll
from fissure.engine.methods.detection.mutation.inversion import inverted_answers
from fissure.engine.methods.detection.mutation.layers import mutant_share
from fissure.engine.methods.detection.mutation.pool import (
    MutantPool,
    PoolRecipe,
    PoolWish,
    project_pool,
    rescreened,
)
from fissure.engine.methods.detection.mutation.prefixes import Prefixes
from fissure.engine.methods.detection.mutation.sprt import ADVERSARIAL, Sprt, normal_rate
from fissure.engine.methods.detection.mutation.timing import timed
from fissure.engine.models.classifier import as_logits
from fissure.engine.models.gradients import input_gradient, log_odds_loss
from fissure.engine.models.guard import Guard
from fissure.engine.results.columns import Columns, declare_column

_NORMAL_IMAGES, _NORMAL_BATCHES = 1000, 16  # fewer images where each one is costly
_MUTANTS_ATTACKED = 8
_FEWEST_TOGETHER, _MOST_TOGETHER = 16, 50  # with fewer, it pays more to reuse unchanged layers

declare_column("lcr", "Label change rate (LCR)", "The share of mutants that change the answer.")
declare_column("verdict", "Verdict", "Adversarial, normal, or undecided when the mutants ran out.")
declare_column("mutants_used", "Mutants used", "How many mutants the test needed for its verdict.")

OnChanges = Callable[[np.ndarray], None]


class LcrCalibration(Struct, frozen=True):
    recipe: PoolRecipe
    images: int
    mean_lcr: float
    normal_lcr: float  # the paper's ς_nr
    seconds_per_answer: float  # of one mutant for one image, in batches


def label_changes(
    pool: MutantPool, images: Tensor, watch: OnChanges | None = None
) -> Steps[tuple[np.ndarray, np.ndarray]]:
    """The model's answers, and by image and mutant whether the mutant answers otherwise.

    `watch` is shown the first image's changes as they come.
    """
    weights, answers, changes = pool.weights, [], []
    parts = images.split(weights.model.batch_size)
    for done, batch in enumerate(parts):
        prefixes = Prefixes(weights, batch)
        own = prefixes.own_answers()
        theirs = own.new_empty(len(pool), len(batch))
        end = 0
        for found in _answers(pool, prefixes, len(batch)):
            theirs[end : end + len(found)] = found
            end += len(found)
            if watch and not done:
                watch((theirs[:end, 0] != own[0]).cpu().numpy())
            yield (done + end / len(pool)) / len(parts)
        answers.append(own)
        changes.append((theirs != own).T)
    return torch.cat(answers).cpu().numpy(), torch.cat(changes).cpu().numpy()


def _answers(pool: MutantPool, prefixes: Prefixes, images: int) -> Iterator[Tensor]:
    """The classes by mutant and image, for some of the mutants at a time."""
    weights, recipe = pool.weights, pool.recipe
    if weights.last_layer:
        yield from prefixes.last_layer_answers(pool.masks)
        return
    together = min(max(weights.model.batch_size // images, 1), _MOST_TOGETHER)
    for start in range(0, len(pool), together):
        end, found = min(start + together, len(pool)), None
        if recipe.operator == "NAI" and end - start >= _FEWEST_TOGETHER:
            found = inverted_answers(
                weights, pool.masks[start:end], recipe.exact, prefixes.features
            )
        if found is None:
            found = torch.stack([prefixes.answers(pool.change(n)) for n in range(start, end)])
        yield found


@dataclass(frozen=True)
class MutationDetector:
    pool: MutantPool
    calibration: LcrCalibration
    test: Sprt

    def examine(self, images: Tensor, draws: ImageDraws) -> Steps[Columns]:
        return self.columns(*(yield from label_changes(self.pool, images)))

    def columns(self, prediction: np.ndarray, changed: np.ndarray) -> Columns:
        """The test reads no further than it needs to. The LCR is of the whole pool."""
        (verdict, used), lcr = self.test.decide(changed), changed.mean(1)
        return {
            "verdict": verdict,
            "flagged": verdict == ADVERSARIAL,
            "lcr": lcr,
            "mutants_used": used,
            "score": lcr,
            "prediction": prediction,
        }

    def surrogate_score(self, images: Tensor, draws: ImageDraws) -> Tensor:
        """The mean cross-entropy of a few random mutants against the model's own answer."""
        weights, graph = self.pool.weights, self.pool.weights.model.graph
        features = weights.features(images)
        leaf = features.detach().requires_grad_(features.requires_grad)
        own = as_logits(graph(leaf.detach(), weights.start)).argmax(1)
        numbers = draws.shared().permutation(len(self.pool))[:_MUTANTS_ATTACKED].tolist()
        if last := weights.last_layer:
            logits = last.logits(graph, *last.both(graph, features), self.pool.masks[numbers])
            odds = log_odds_loss(logits.flatten(0, 1), own.repeat(len(numbers)))
            return F.softplus(odds).view(len(numbers), -1).mean(0)
        total, slope = leaf.new_zeros(len(images)), torch.zeros_like(leaf)
        for number in numbers:
            # The weights are about to change back, so the gradient cannot wait for the caller.
            with weights.changed(self.pool.change(number)):
                loss = F.softplus(log_odds_loss(as_logits(graph(leaf, weights.start)), own))
                slope += input_gradient(loss, leaf)
            total += loss.detach()
        tangent = ((features - leaf.detach()) * slope).flatten(1).sum(1)
        return (total + tangent) / len(numbers)

    @property
    def cost(self) -> float:
        """The operations of the model and all its mutants, as a multiple of the model's."""
        return 1 + len(self.pool) * mutant_share(self.pool.weights)

    def guard(self) -> Guard:
        run, poll = run_and_poll(self.pool, self.test)
        return Guard(run, self.examine, self.test.threshold, self.cost, poll)


def calibrate(job: Job, pool: MutantPool, left_out: LeftOut = ()) -> Work[LcrCalibration]:
    def rates_of(images: ImageSet) -> Work[tuple[list[float], float]]:
        asking = within(label_changes(pool, job.tensors(images)[0]), 0, 1)
        (_, changed), seconds = yield from timed(asking, job.device)
        return changed.mean(1).tolist(), seconds

    def measure() -> Work[LcrCalibration]:
        rates, seconds = list[float](), 0.0
        most = min(_NORMAL_IMAGES, _NORMAL_BATCHES * job.model.nominal_batch)
        images = yield from within(benign_calibration(job, most), 0, 0)
        for batch, rows in batches(job, images):  # each is cached, so a stop loses little
            question = ["LCR", pool.recipe.question, batch.source]
            work = job.shared(question, tuple[list[float], float], partial(rates_of, batch))
            found, spent = yield from within(
                work, rows.start / len(images), rows.stop / len(images)
            )
            rates, seconds = rates + found, seconds + spent
        kept = np.array(rates)[outside(images.source, left_out)]
        normal, each = normal_rate(kept, len(pool)), seconds / len(rates) / len(pool)
        return LcrCalibration(pool.recipe, len(kept), float(kept.mean()), normal, each)

    question = ["normal LCR", pool.recipe.question, *left_out]
    return (yield from job.shared(question, LcrCalibration, measure))


def refitted(job: Job, detector: MutationDetector, left_out: LeftOut) -> Work[MutationDetector]:
    phases = Phases({"pool": 3, "threshold": 7})
    pool = yield from phases.run("pool", rescreened(job, detector.pool, left_out))
    calibration = yield from phases.run("threshold", calibrate(job, pool, left_out))
    test = detector.test.scaled(calibration.normal_lcr / detector.calibration.normal_lcr)
    return MutationDetector(pool, calibration, test)


def mutation_detector(
    job: Job, wish: PoolWish, rho: float = 1.0, alpha: float = 0.05, beta: float = 0.05
) -> Work[MutationDetector]:
    """The pool and its normal LCR are worked out once in a project."""
    phases = Phases({"pool": 3, "threshold": 7})
    pool = yield from phases.run("pool", project_pool(job, wish))
    calibration = yield from phases.run(
        "threshold", calibrate(job, pool), "Calibrating the threshold"
    )
    normal = calibration.normal_lcr
    test = Sprt.above(normal, rho, alpha, beta)
    if not test.possible:
        raise UserError(
            f"Normal images have an LCR of {percent(min(normal, 1))}, so that with ρ = {rho:g} no "
            "image could be above the threshold.",
            "Lower rho."
            if Sprt.above(normal, 1).possible
            else "Use more mutants, or a lower rate.",
        )
    return MutationDetector(pool, calibration, test)
