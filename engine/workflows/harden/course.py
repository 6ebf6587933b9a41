"""A course of training: each recipe has a short trial, and the best goes on."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.progress import Phases, Progress, Work, with_note, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.training.adversarial_losses import train_adversarially
from fissure.engine.methods.training.band_training import train_behind_band
from fissure.engine.methods.training.datasets import in_memory, steering_images, usable_for_training
from fissure.engine.methods.training.feature_matching import (
    FeatureMatching,
    MatchingValidation,
    RandomDamage,
)
from fissure.engine.methods.training.history import TrainingHistory, ValidationResult, history_of
from fissure.engine.methods.training.lineage import derived_model
from fissure.engine.methods.training.outcome import has_collapsed
from fissure.engine.methods.training.trainer import Diverged, train
from fissure.engine.methods.training.validation import Validation
from fissure.engine.models.classifier import Classifier
from fissure.engine.workflows.audit.timing import measure_speed
from fissure.engine.workflows.harden.recipes import (
    TRIALS_SHARE,
    HardenPlan,
    RecipeCandidate,
    make_plan,
    plan_for_conditions,
    selection_score,
)
from fissure.engine.workflows.harden.state import (
    FINAL,
    SCHEDULE,
    TRIALS,
    WEAKNESSES,
    FinalTraining,
    HardenParams,
    TrialResult,
    trial_name,
)
from fissure.engine.workflows.harden.weaknesses import Weaknesses, find_weaknesses

_RESERVE = 0.02  # of the time, for the last step and for storing the model
_LEAST_FINAL_SHARE = 0.5  # of the time, however long the reading and the trials took
_HARMS_SHARE = 0.1  # of the time, at most, for finding what harms the model
_TRIAL_EPOCHS = 0.3  # of the most, against an attacker
_SPARED, _SPARED_IF_ATTACKED = 0.25, 0.5  # of a batch, from damage
_COLLAPSE_PENALTY = 10


def run_course(job: Job, params: HardenParams, model: Classifier) -> Work[TrainingHistory]:
    phases = Phases({"plan": 0, "trials": TRIALS_SHARE, "restore": 0, "final": 1 - TRIALS_SHARE})
    course = yield from phases.run("plan", _prepare(job, params))
    if (final := job.kept_as(FINAL, FinalTraining)) is None:
        trials = (
            [] if course.plan.hurried else (yield from phases.run("trials", course.run_trials()))
        )
        scores = [(not result.diverged, course.score(result.check)) for result in trials]
        seconds = 60 * params.minutes
        left = (1 - _RESERVE) * seconds - job.run.seconds - course.plan.check_seconds
        best = scores.index(max(scores)) if scores else 0
        final = FinalTraining(best, max(left, _LEAST_FINAL_SHARE * seconds), job.run.seconds)
        job.keep(FINAL, Record(final))
    winner = course.plan.candidates[final.winner]
    if not winner.band and not course.plan.hurried:  # a band always starts from the original
        yield from phases.run("restore", course.run_trial(final.winner, model))
    recipe = replace(winner.recipe, seconds=final.seconds, epochs=params.most_epochs)
    validation = None if course.plan.hurried else course.validation(final=True)
    training = course.train(model, replace(winner, recipe=recipe), validation)
    return (yield from phases.run("final", training))


def _prepare(job: Job, params: HardenParams) -> Work["_Course"]:
    images = yield from usable_for_training(job, job.imported("training"))
    images = yield from within(in_memory(images), 0, 0, "Reading images")
    passes = math.inf
    if (plan := job.kept_as(SCHEDULE, HardenPlan)) is None:
        speed, seconds = (yield from measure_speed(job, params.threat_model)), 60 * params.minutes
        if params.against_attacker:
            plan = make_plan(job.model, params, seconds, speed, len(images))
        else:
            plan = plan_for_conditions(job.model, seconds, speed, len(images))
        job.keep(SCHEDULE, Record(plan))
        passes = _HARMS_SHARE * seconds / speed.forward
        yield Progress(0, plan.forecast)
    calibration = steering_images(job).head(plan.scored)
    damage = weak = None
    if "conditions" in params.require:
        if (weaknesses := job.kept_as(WEAKNESSES, Weaknesses)) is None:
            weaknesses = yield from find_weaknesses(job, params, images, passes)
            job.keep(WEAKNESSES, Record(weaknesses))
        spared = _SPARED_IF_ATTACKED if params.against_attacker else _SPARED
        damage = RandomDamage(weaknesses.kinds, job.info.on_grey, spared)
        images, weak = weaknesses.emphasised(images)
    before = yield from within(Validation(calibration).run(job, job.model, 0), 0, 0)
    return _Course(job, params, plan, images, calibration, before.clean.value, damage, weak)


@dataclass(frozen=True)
class _Course:
    job: Job
    params: HardenParams
    plan: HardenPlan
    images: ImageSet
    calibration: ImageSet
    clean_before: float  # the original's accuracy on the calibration images
    damage: RandomDamage | None
    weak: np.ndarray | None = None  # which of `images` lie in a weak slice

    @property
    def matching(self) -> FeatureMatching:
        assert self.damage
        return FeatureMatching.of(self.job.model, self.damage, self.weak)

    def validation(self, *, final: bool = False) -> Validation:
        params, plan = self.params, self.plan
        if params.against_attacker:
            return Validation(self.calibration, params.threat_model, plan.probed, score=self.score)
        damaged = plan.scored // 2 if final else plan.scored  # the final checks only draw a curve
        return MatchingValidation(self.calibration, matching=self.matching, damaged=damaged)

    def score(self, check: ValidationResult) -> float:
        """A model that always names one class cannot be fooled, and must not win by that."""
        collapsed = has_collapsed(self.clean_before, check.clean.value, self.calibration.labels)
        own = selection_score(self.params, check) if check.loss is None else -check.loss
        return own - _COLLAPSE_PENALTY * collapsed

    def train(
        self,
        model: Classifier,
        candidate: RecipeCandidate,
        validation: Validation | None = None,
        name: str = "",
    ) -> Work[TrainingHistory]:
        given = self.job, model, self.images, candidate.recipe
        if candidate.config is None:
            return train(*given, self.matching.loss, validation=validation, name=name)
        training = train_behind_band if candidate.band else train_adversarially
        threat_model = self.params.threat_model
        return training(*given, candidate.config, threat_model, validation, name, self.damage)

    def run_trials(self) -> Work[list[TrialResult]]:
        job, numbers = self.job, range(len(self.plan.candidates))
        trials = job.kept_as(TRIALS, list[TrialResult]) or []
        phases = Phases(
            {(n, part): weight for n in numbers for part, weight in (("train", 1), ("score", 0))}
        )
        for number in numbers[len(trials) :]:
            model, title = derived_model(job, "on trial"), self.plan.candidates[number].title
            yield from phases.run((number, "train"), self.run_trial(number, model))
            history = history_of(job, trial_name(number))
            checking = self.validation().run(job, model, history.epochs)
            check = yield from phases.run((number, "score"), checking, f"Scoring “{title}”")
            trials.append(TrialResult(title, check, history.diverged))
            job.keep(TRIALS, Record(trials))
        return trials

    def run_trial(self, number: int, model: Classifier) -> Work[None]:
        """Train `model` with one candidate, or load its weights if that trial has been run."""
        params, share = self.params, TRIALS_SHARE / len(self.plan.candidates)
        epochs = int((_TRIAL_EPOCHS if params.against_attacker else share) * params.most_epochs)
        trial = self.plan.candidates[number].on_trial(share * 60 * params.minutes, max(epochs, 1))
        training = self.train(model, trial, name=trial_name(number))
        with suppress(Diverged):
            yield from with_note(training, f"Trying “{trial.title}”")
