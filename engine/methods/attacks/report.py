"""The figures and plots of an attack, from the judge's columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from fissure.engine.core.wording import percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.accuracy import accuracy_by_class
from fissure.engine.methods.attacks.caveats import AttackCaveat
from fissure.engine.methods.attacks.eot import PASSES
from fissure.engine.methods.attacks.threat_model import (
    LEVELS,
    ThreatModel,
    epsilon_text,
    norm_symbol,
)
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import (
    Block,
    Condition,
    Curves,
    Guide,
    Headline,
    Note,
    Series,
    Where,
    where,
)
from fissure.engine.results.stats import Rate, clopper_pearson

CLEAN_HELP = "The share of the unchanged images that the model gets right."
FOOLED = (*where(success=True), Condition("distance", ">", 0))
_CURVE_POINTS = 60


class AttackSummary(Struct, frozen=True):
    """What other methods read of an attack with a fixed ε, through `RunView.summary`."""

    clean_accuracy: float
    robust_accuracy: float | None  # None if the worst-case attack could use no gradients
    # Why the robust accuracy may be far too high. Only gradient attacks have this key.
    unresolved: tuple[str, ...] = ()


def clean_accuracy(images: ImageSet) -> Rate:
    return Rate.of(images["clean_prediction"] == images.labels, images.groups)


def survivors(images: ImageSet) -> np.ndarray:
    return (images["clean_prediction"] == images.labels) & (images["prediction"] == images.labels)


def attacked(images: ImageSet, target: int | None) -> np.ndarray:
    """The rows that the model got right, and that were not of the class aimed at already."""
    right = images["clean_prediction"] == images.labels
    return right if target is None else right & (images.labels != target)


def robust_accuracy(images: ImageSet) -> Rate:
    return Rate.of(survivors(images), images.groups)


def describe_attack(
    images: ImageSet,
    model: ModelInfo,
    threat_model: ThreatModel,
    caveat: AttackCaveat,
    *,
    smallest: bool,
    target: int | None,
    allowance: str,
) -> tuple[dict[str, Any], tuple[Block, ...]]:
    """`allowance` says in words what the attack could change, where ε does not say it all."""
    clean, robust = clean_accuracy(images), robust_accuracy(images)
    tried = attacked(images, target)
    fooled = Rate.of(images["success"][tried], images.groups[tried])
    summary = {"images": len(images), **clean.summary("clean_accuracy")}
    summary |= fooled.summary("success_rate") | {"bad_gradients": int(images["bad_gradient"].sum())}
    blocks: list[Block] = []
    if threat_model.asked is not None or not smallest:
        summary |= caveat.summary(robust)
        aim = "" if target is None else f", aiming only at {model.class_names[target]}"
        blocks.append(caveat.headline(robust, allowance + aim))
    if threat_model.asked is not None:
        summary["effective_epsilon"] = threat_model.epsilon
    if smallest:
        distances = np.where(images["success"], images["distance"], np.inf)[tried]
        median = float(np.median(distances)) if tried.any() else np.inf
        summary["median_distance"] = median if np.isfinite(median) else None
        blocks.append(_median_headline(median, threat_model, FOOLED))
    blocks += [
        clean.headline("Clean accuracy", CLEAN_HELP, ()),
        fooled.headline("Fooled", "Of the images that the model got right unchanged.", FOOLED),
        *budget_notes(threat_model),
    ]
    blocks += _cautions(images)
    if "pass_accuracy" in images.columns:
        right = images["clean_prediction"] == images.labels
        mean = float((images["pass_accuracy"] * right).mean())
        summary["mean_robust_accuracy"] = None if caveat.unknown else mean
        text = (
            f"The model's answers vary by chance, so each image was judged on {PASSES} fresh "
            f"passes. A single pass is right {percent(mean)} of the time under this attack."
        )
        blocks.append(Note(text))
    if smallest and (unbroken := fooled.total - fooled.hits) and threat_model.asked is None:
        text = (
            f"No change was found for {_images(unbroken)}. The curve counts such an image as "
            "standing at every ε, which flatters the model."
        )
        blocks.append(Note(text, "warning", where(success=False, robust=True)))
    if smallest:
        blocks.append(accuracy_curve(images, threat_model))
    else:
        blocks.append(
            accuracy_by_class(f"{caveat.measure} by class", images, survivors(images), model)
        )
    return summary, tuple(blocks)


def _cautions(images: ImageSet) -> Iterator[Note]:
    if count := int(images["bad_gradient"].sum()):
        text = f"The gradient was not a finite number for {_images(count)}, which weakens attacks."
        yield Note(text, "warning", where(bad_gradient=True))
    # The worst-case attack makes up for missing gradients, and gives its own account of them.
    adaptive = "in_doubt" in images.columns or "no_gradient" not in images.columns
    if not adaptive and (count := int((images["no_gradient"] & survivors(images)).sum())):
        text = (
            f"For {_images(count)} that stood, the gradient was always zero, so it led nowhere. "
            "The model may be far less robust than this: run the worst-case attack."
        )
        yield Note(text, "warning", where(no_gradient=True, robust=True))
    if "off_grid" in images.columns and (count := int(images["off_grid"].sum())):
        text = (
            f"For {_images(count)}, ε is less than the distance to the nearest 8-bit image. They "
            "were judged unrounded, so a saved PNG may not fool the model."
        )
        yield Note(text, "warning", where(off_grid=True))


def _images(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"


def _median_headline(median: float, threat_model: ThreatModel, images: Where) -> Headline:
    value = epsilon_text(median, threat_model.norm) if np.isfinite(median) else "not reached"
    return Headline(
        "Median smallest change",
        value,
        f"{norm_symbol(threat_model.norm)}, with pixels from 0 to 1",
        "A change of this size fools the model on half of the images that it got right.",
        images,
    )


def budget_notes(threat_model: ThreatModel) -> list[Note]:
    if not threat_model.asked or threat_model.asked - threat_model.epsilon < 1e-6:
        return []
    if threat_model.epsilon == 0:
        text = (
            f"ε = {threat_model.asked:g} is less than one grey level (1/255), so no 8-bit image "
            "could change. Raise ε, or turn 8-bit images off."
        )
        return [Note(text, "warning")]
    effective = epsilon_text(threat_model.epsilon, threat_model.norm)
    return [
        Note(f"Images have 8 bits, so ε = {threat_model.asked:g} allows a change of {effective}.")
    ]


def accuracy_curve(
    images: ImageSet, threat_model: ThreatModel, among: Where = (), guides: tuple[Guide, ...] = ()
) -> Curves:
    """Each image's smallest change says at which ε it falls, so one run gives the whole curve."""
    falls_at = np.sort(np.where(survivors(images), np.inf, images["distance"]))
    finite = falls_at[np.isfinite(falls_at)]
    marks = [guide.value for guide in guides if guide.axis == "x"]
    furthest = max([np.quantile(finite, 0.99) if len(finite) else 0, *marks]) * 1.1 or 0.1
    budgets = np.linspace(0, min(furthest, threat_model.epsilon), _CURVE_POINTS)
    if threat_model.norm == "linf":
        budgets = np.unique(budgets.clip(max=1))
    if threat_model.whole_levels:
        budgets = np.unique(np.ceil(budgets * LEVELS - 1e-6).astype(int)) / LEVELS
    accuracy = 1 - np.searchsorted(falls_at, budgets, "right") / len(images)
    trials = robust_accuracy(images).independent
    low, high = clopper_pearson(accuracy * trials, trials)
    broken = (*among, *where(success=True))
    series = Series(
        "Accuracy",
        tuple(budgets.tolist()),
        tuple((100 * accuracy).tolist()),
        "adversarial",
        tuple((100 * low).tolist()),
        tuple((100 * high).tolist()),
        tuple((*broken, Condition("distance", "≤", value)) for value in budgets.tolist()),
    )
    return Curves(
        "Accuracy against ε",
        "The sooner the line falls, the less change it takes to fool the model. The band is the "
        "95% interval.",
        epsilon_axis(threat_model),
        "Accuracy (%)",
        (series,),
        (0, 100),
        guides,
        x_unit="levels" if threat_model.whole_levels else "plain",
    )


def epsilon_axis(threat_model: ThreatModel) -> str:
    if threat_model.whole_levels:
        return "Allowed change to each pixel (ε)"
    return f"Allowed change ε ({norm_symbol(threat_model.norm)}, pixels from 0 to 1)"
