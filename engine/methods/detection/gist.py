"""A detector's finding in plain words, and what to do next."""

from fissure.engine.core.wording import counted
from fissure.engine.methods.detection.charts import evasion_rate, flagged_rate
from fissure.engine.methods.detection.evaluation import ATTACKS, DetectorEvaluation
from fissure.engine.results.blocks import Gist, NextStep, Where, where


def opening(evaluation: DetectorEvaluation) -> tuple[Gist, NextStep]:
    benign, caught = evaluation.benign, flagged_rate(evaluation.attacks)
    alarms = flagged_rate([benign])
    text = f"wrongly stopped {alarms.hits:,} of {counted(alarms.total, 'good image')}"
    images: Where = (*benign.where, *where(flagged=True))
    if caught.total:
        text = f"caught {caught.hits:,} of {counted(caught.total, 'attack')} and {text}"
        images = (*ATTACKS, *where(flagged=False))
    evaded = evasion_rate(evaluation.adaptive) if evaluation.adaptive else None
    if not (evaded and evaded.hits):
        step = NextStep(
            "See how it compares with the other defences before you rely on it.",
            "No detector is known to stop every attacker who knows of it.",
            method="defence-matrix",
            button="Compare defences…",
        )
        return Gist(f"The detector {text}.", images), step
    through = f"got through on {evaded.hits:,} of {counted(evaded.total, 'image')}"
    step = NextStep(
        "Do not rely on the detector alone: train the model against attacks too.",
        "Someone who knows that it is there can get past it.",
        method="harden",
        settings={"require": ["ordinary", "attacker"]},
        button="Harden…",
    )
    return Gist(f"The detector {text}, but an attacker who knew of it {through}.", images), step


def verdict_opening(method: str, flagged: bool) -> tuple[Gist, NextStep]:
    seen = "looks as if it has been" if flagged else "does not look as if it has been"
    step = NextStep(
        "Test the detector on many images, to learn how far its word can be trusted.",
        "It stops some good images, and misses some attacks.",
        method=method,
        button="Test the detector…",
    )
    return Gist(f"To the detector, this image {seen} tampered with."), step
