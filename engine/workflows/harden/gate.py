"""Decides whether a trained model is handed over."""

from collections.abc import Iterable

from fissure.engine.core.wording import percent
from fissure.engine.methods.training.outcome import has_collapsed
from fissure.engine.workflows.harden.comparison import CLEAN, Answers, pooled
from fissure.engine.workflows.harden.state import HardenParams

_TOLERATED = 0.02  # of the clean accuracy


def objection(params: HardenParams, answers: dict[str, Answers], trained: Iterable[str]) -> str:
    """Why it is no improvement, or nothing. Against an attacker, some clean accuracy must go."""
    clean = answers[CLEAN]
    before, after = (rate.value for rate in clean.rates)
    fall = f"its accuracy on unchanged images fell from {percent(before)} to {percent(after)}"
    if has_collapsed(before, after, clean.images.labels):
        return f"The trained model has collapsed: {fall}."
    if params.against_attacker:
        return ""
    gain, loss = pooled([answers[kind] for kind in trained]).change, -clean.change.value
    if gain.value <= 0:
        return f"The trained model is no better under the damage that it trained on: {gain}."
    is_sure = clean.change.bounds()[1] < 0
    if loss >= gain.value or (loss > _TOLERATED and is_sure):
        return f"The trained model gained {gain} under damage, but {fall}."
    return ""
