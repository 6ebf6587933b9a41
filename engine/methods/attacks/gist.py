"""An attack's finding in plain words, and what to do next."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fissure.engine.core.wording import counted, percent, quoted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.caveats import AttackCaveat
from fissure.engine.methods.attacks.epsilon import UNSEEN_LEVELS
from fissure.engine.methods.attacks.report import FOOLED, attacked, clean_accuracy
from fissure.engine.methods.attacks.threat_model import LEVELS, Norm
from fissure.engine.results.blocks import Gist, NextStep, where

_UNSEEN_LEVELS = {"linf": UNSEEN_LEVELS, "l2": 1}  # at the worst pixel, and as the root mean square


def gist(
    job: Job,
    images: ImageSet,
    norm: Norm,
    target: int | None,
    caveat: AttackCaveat,
    *,
    few_pixels: bool,
) -> Gist:
    """It goes by the changes that were made, which may be far smaller than those allowed."""
    tried = attacked(images, target)
    sizes = images["distance"][tried & images["success"]]
    if not clean_accuracy(images).hits:
        return Gist("The model got none of these images right, so there was nothing to attack.", ())
    if not tried.any():
        return Gist("Each image that the model got right is of the class aimed at already.", ())
    among = f"the {counted(int(tried.sum()), 'image')} that the model got right"
    if not len(sizes):
        text = f"This attack turned none of {among}, though a stronger one may."
        return Gist(text, where(robust=True))
    turned = f"turned {len(sizes):,} of {among}"
    if target is not None:
        turned += f" into {quoted(job.info.class_names[target])}"
    more = "; a stronger attack may turn more" if caveat.loose and len(sizes) < tried.sum() else ""
    if few_pixels:
        return Gist(f"Painting over some of the pixels {turned}{more}.", FOOLED)
    values = 1 if norm == "linf" else math.prod(job.info.input_shape)
    unseen = int(np.sum(sizes * LEVELS / math.sqrt(values) <= _UNSEEN_LEVELS[norm] + 1e-3))
    if unseen == len(sizes):
        return Gist(f"A change too small to see {turned}{more}.", FOOLED)
    some = f", and for {unseen:,} it was too small to see" if unseen else ""
    return Gist(f"A deliberate change {turned}{some}{more}.", FOOLED)


def next_step(job: Job, images: ImageSet, withheld: Mapping[str, Any], ensemble: bool) -> NextStep:
    """`withheld` is the effort that might have changed the figures."""
    settings, standing = job.run.params | job.run.asked, images["robust"].astype(bool)
    given = {key: value for key, value in settings.items() if value is not None}
    if not clean_accuracy(images).hits:
        return NextStep(
            "Check the labels, and how the model takes its images.",
            "It is wrong on every one without any attack.",
            method="data-check",
            button="Check the images…",
        )
    if withheld and standing.any():
        return NextStep(
            "Give the attack its full effort before you rely on the images that stood.",
            "It was cut short to be quick on this model. In full it takes many times as long.",
            where(robust=True),
            job.run.method,
            given | dict(withheld),
            button="Attack in full…",
        )
    if standing.any() and not ensemble:
        return NextStep(
            "Try the strongest attack before you rely on the images that stood.",
            f"One attack alone left {counted(int(standing.sum()), 'image')} standing.",
            where(robust=True),
            "worst-case",
            {key: given[key] for key in ("epsilon", "norm") if key in given},
            button="Run the worst-case attack…",
        )
    return NextStep(
        "If someone could tamper with the model's images, train it against that.",
        f"An attacker can leave it right on {percent(float(standing.mean()))} of the images"
        + (", and perhaps on far fewer." if standing.any() else "."),
        method="harden",
        settings={"require": ["ordinary", "attacker"]},
        button="Harden…",
    )
