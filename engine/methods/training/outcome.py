"""What a new model can be expected to gain, and what it has gained and lost, in plain words."""

from typing import Literal

import numpy as np

from fissure.engine.data.shapes import is_large
from fissure.engine.methods.accuracy import STAGE as SCORED
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.methods.training.evaluation import (
    NEW,
    ORIGINAL,
    ModelEvaluation,
    ModelEvaluationParams,
    new_errors,
)
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Block, Gist, NextStep, Where
from fissure.engine.results.paired_difference import PairedChange

Setback = Literal["collapsed", "net-loss", "no-gain"]

# Each follows "The new model".
SETBACKS: dict[Setback, str] = {
    "collapsed": "is ruined",
    "net-loss": "lost more on unchanged images than it gained under attack",
    "no-gain": "is no harder to fool than the original",
}
NOTABLE_LOSS = 0.02  # of clean accuracy
_KEEPS_NEXT_TO_NOTHING = 0.1  # under attack


def forecast(model: ModelInfo, images: int, epochs: float, threat_model: ThreatModel) -> str:
    """A warning, by rule of thumb. Published robust models had more, most of them far more."""
    least_images, least_attacked = (1_000, 50_000) if model.on_grey else (10_000, 500_000)
    if images >= least_images and images * epochs >= least_attacked:
        return ""
    photos = is_large(model.image_side) and threat_model.norm == "linf"
    if photos and threat_model.epsilon <= 1 / LEVELS:
        return (
            "Expect a modest gain at most, and perhaps a loss on unchanged images. With "
            f"{images:,} training photos, much stays open to an attacker, even at this budget."
        )
    modest = ", and so does a budget of 1/255" * photos
    return (
        "Expect little against an attacker, and a loss on unchanged images. This training has "
        f"about {images * epochs:,.0f} attacked images, made from {images:,} training images. For "
        f"images like these it usually takes over {least_attacked:,}, made from over "
        f"{least_images:,}. Hardening against poor images alone needs far less{modest}."
    )


def guessing_accuracy(labels: np.ndarray) -> float:
    """That of always naming the commonest class."""
    return float(np.bincount(labels[labels >= 0], minlength=1).max() / len(labels))


def has_collapsed(before: float, after: float, labels: np.ndarray) -> bool:
    """Whether it has lost over half of its lead on always naming the commonest class."""
    guessing = guessing_accuracy(labels)
    return bool(before > guessing and after < (before + guessing) / 2)


def collapsed(evaluation: ModelEvaluation, name: str) -> bool:
    """Such a model is hard to fool only because it hardly looks at the image."""
    run, old = evaluation.clean_run(name), evaluation.scores(ORIGINAL).clean
    images = run.stage(SCORED) if run else None
    if not images or not old:
        return False
    return has_collapsed(old.value, images["correct"].mean(), images.labels)


def setback_of(evaluation: ModelEvaluation, name: str) -> Setback | None:
    """Why the model measured as `name` is no improvement, as far as that is known yet."""
    if collapsed(evaluation, name):
        return "collapsed"
    new, old = evaluation.scores(name), evaluation.scores(ORIGINAL)
    if not (new.clean and old.clean and new.fresh and old.fresh):
        return None
    gain, loss = new.fresh.value - old.fresh.value, old.clean.value - new.clean.value
    if loss > max(gain, NOTABLE_LOSS):
        return "net-loss"
    return "no-gain" if gain <= 0 else None


def nothing_to_gain(evaluation: ModelEvaluation) -> bool:
    """Whether the original withstood the attack on every image that it gets right."""
    run = evaluation.fresh_run(ORIGINAL)
    images = run.stage(ATTACKED) if run else None
    return bool(images and images["robust"].any() and not new_errors(images).any())


def gain_may_be_chance(evaluation: ModelEvaluation) -> bool:
    """Whether more images stand the attack than before, but too few more to be sure of it."""
    runs = (evaluation.fresh_run(name) for name in (ORIGINAL, NEW))
    old, new = (run.stage(ATTACKED) if run else None for run in runs)
    if not old or not new:
        return False
    _, old_rows, new_rows = np.intersect1d(old.source, new.source, return_indices=True)
    old, new = old.take(old_rows), new.take(new_rows)
    change = PairedChange.of(old["robust"].astype(bool), new["robust"].astype(bool), new.groups)
    return change.bounds()[0] <= 0 < change.value


def is_refuted(evaluation: ModelEvaluation) -> bool:
    """Whether the figures show that a `forecast` of little gain does not apply."""
    gained = evaluation.scores(NEW).fresh and not setback_of(evaluation, NEW)
    gained = gained and not gain_may_be_chance(evaluation)
    return bool(gained) or (nothing_to_gain(evaluation) and not collapsed(evaluation, NEW))


def _budget(params: ModelEvaluationParams) -> dict[str, object]:
    return {"epsilon": params.epsilon, "norm": params.norm, "quantize": params.quantize}


def _wider(params: ModelEvaluationParams) -> float:
    wider = 4 * max(params.threat_model.epsilon, 1 / LEVELS)
    return min(wider, 1) if params.norm == "linf" else wider


def comparing_step(evaluation: ModelEvaluation) -> NextStep:
    return NextStep(
        "Compare the two versions before you replace the original.",
        "That shows which images were mended, and which the new model gets wrong.",
        method="compare",
        settings=_budget(evaluation.params),
        button="Compare…",
    )


def hardening_step(evaluation: ModelEvaluation, text: str) -> NextStep:
    return NextStep(
        text,
        "Harden attacks the model anew while it learns, and first says what your images can buy.",
        method="harden",
        settings=_budget(evaluation.params) | {"require": ["ordinary", "attacker"]},
        button="Harden…",
    )


def _keeping_step(evidence: str) -> NextStep:
    return NextStep(
        "Keep the original.",
        f"{evidence} Hardening against poor images asks far less of a model.",
        method="harden",
        settings={"require": ["ordinary", "conditions"]},
        button="Harden for poor images…",
    )


def opening(
    evaluation: ModelEvaluation, name: str, images: dict[str, Where], *, hardened: bool
) -> list[Block]:
    """The gist and the next step for the model measured as `name`, once it has been scored."""
    new, old = evaluation.scores(name), evaluation.scores(ORIGINAL)
    if not new.clean or not old.clean:
        return []
    clean = f"gets {new.clean.counts()} unchanged images right (the original, {old.clean.hits:,})"
    setback = setback_of(evaluation, name)
    if setback == "collapsed":
        step = _keeping_step("A model that hardly looks at images is hard to fool, and of no use.")
        return [Gist(f"The new model {SETBACKS[setback]}: it {clean}.", images["clean"]), step]
    if not new.fresh or not old.fresh:
        text = f"The new model {clean}, and has yet to be attacked."
        return [Gist(text, images["clean"]), comparing_step(evaluation)]
    kept = f"{new.fresh.counts()} when someone tries to fool it (the original, {old.fresh.hits:,})"
    doubt = ", which may be far too high" if evaluation.unresolved(name) else ""
    lead = f"The new model {SETBACKS[setback]}: it" if setback else "The new model"
    gist = Gist(f"{lead} {clean}, and {kept}{doubt}.", images["fresh"])
    if setback and nothing_to_gain(evaluation):
        step = NextStep(
            "Keep the original, and try it against a larger budget.",
            "Nothing fooled it within this one, so there was nothing to gain.",
            method="worst-case",
            settings=_budget(evaluation.params) | {"epsilon": _wider(evaluation.params)},
            button="Attack…",
        )
        return [gist, step]
    if setback and hardened:
        return [gist, _keeping_step("Against an attacker it takes many images, and much time.")]
    if setback == "net-loss":
        return [gist, _keeping_step("This one makes more mistakes in ordinary use.")]
    can_harden = "training" in evaluation.job.info.capabilities and not hardened
    if can_harden and new.fresh.value < _KEEPS_NEXT_TO_NOTHING:
        text = "It is still easy to fool. If that matters, harden the original."
        return [gist, hardening_step(evaluation, text)]
    return [gist, comparing_step(evaluation)]


def unscored(*trainings: TrainingHistory) -> list[Block]:
    """The gist until the new model has been scored, which holds for a stopped run too."""
    if any(history.diverged for history in trainings):
        return [Gist("Training went out of control, so the model was taken back to before that.")]
    done = sum(history.done for history in trainings) / len(trainings)
    return [Gist(f"Training is {done:.0%} done, and the new model has yet to be tested.")]
