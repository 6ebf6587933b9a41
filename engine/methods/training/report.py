"""Reports a model's evaluation in such a way that transfer cannot be taken for robustness."""

from typing import Any

from msgspec.structs import replace

from fissure.engine.core.wording import aligned_percent, percent
from fissure.engine.jobs.method import method_named
from fissure.engine.methods.accuracy import STAGE as SCORED
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.training.evaluation import NEW, ORIGINAL, ModelEvaluation, ModelScores
from fissure.engine.methods.training.outcome import opening, setback_of
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Condition,
    Headline,
    Note,
    Result,
    ShownSet,
    Table,
    Where,
    where,
)
from fissure.engine.results.stats import Rate

CLEAN, TRANSFER, FRESH = "Clean accuracy", "Transfer: old attacks replayed", "Fresh attack"
_KEYS = {"clean": "clean_accuracy", "transfer": "transfer_accuracy", "fresh": "robust_accuracy"}
_MISLEADING_GAP = 0.1
_CLEAN_HELP = "The share of the unchanged evaluation images that the new model gets right."
_TRANSFER_HELP = (
    "Accuracy on a fixed set of images that fooled the original model, which scores 0% there by "
    "construction. It is the papers' measure. It is not robustness: an attacker would make new "
    "images for the new model."
)
_FRESH_HELP = (
    "The share that stays right under a worst-case attack on the new model itself. This is the "
    "figure to go by. It is an upper bound: a stronger attack can only lower it."
)


def scores_summary(scores: ModelScores) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for part, key in _KEYS.items():
        rate = getattr(scores, part)
        summary |= rate.summary(key) if rate else {key: None, f"{key}_interval": None}
    return summary


def describe_evaluation(
    evaluation: ModelEvaluation, name: str = NEW, *, hardened: bool = False
) -> Result:
    """Sets the model measured as `name` beside the original. It is empty at first.

    A model that is `hardened` has learned from fresh attacks, so Harden is not advised for it.
    """
    new, old = evaluation.scores(name), evaluation.scores(ORIGINAL)
    summary = scores_summary(new) | {"original": scores_summary(old)}
    threat_model = evaluation.params.threat_model
    summary["effective_epsilon"] = threat_model.epsilon
    summary["setback"] = setback_of(evaluation, name)
    if not new.clean:
        return Result(summary)
    sets, own = shown_sets(evaluation, name, "New model")
    old_sets, earlier = shown_sets(evaluation, ORIGINAL, "Original")
    blocks: list[Block] = [
        *opening(evaluation, name, own, hardened=hardened),
        before_and_after(
            "Robust under a fresh attack", _FRESH_HELP, new.fresh, old.fresh, own["fresh"]
        ),
        before_and_after(CLEAN, _CLEAN_HELP, new.clean, old.clean, own["clean"]),
        transfer_headline(new, own["transfer"]),
        *transfer_warning(new),
    ]
    meanings = {
        "clean": (CLEAN, "Does it still do its job?"),
        "transfer": (TRANSFER, "Are the old mistakes mended?"),
        "fresh": (f"{FRESH}, {threat_model}", "Is it harder to fool? Go by this."),
    }
    rows = tuple(
        (
            Cell(title),
            Cell(question),
            rate_cell(getattr(old, part), earlier[part]),
            rate_cell(getattr(new, part), own[part]),
        )
        for part, (title, question) in meanings.items()
    )
    attacks = " and ".join(method_named(method).title for method in evaluation.fixed_attacks)
    caption = (
        f"Transfer replays the {attacks} images that fooled the original model. The fresh attack "
        "is made anew for each model. Below each rate are its count and 95% interval."
    )
    header = ("Measure", "The question", "Original", "New model")
    blocks.append(Table("Before and after", caption, header, rows))
    blocks += (Note(text, "warning") for text in evaluation.unresolved(name))
    if not (evaluation.job.data.set_aside or evaluation.job.run.fair_training):
        blocks.append(Note(evaluation.job.data.split_text(), "warning"))
    references = (replace(shown, reference=True) for shown in old_sets)
    return Result(summary, tuple(blocks), (*sets, *references))


def transfer_headline(scores: ModelScores, images: Where) -> Headline:
    return before_and_after(
        "Transfer only, not robustness", _TRANSFER_HELP, scores.transfer, None, images
    )


def transfer_warning(scores: ModelScores) -> list[Note]:
    transfer, fresh = scores.transfer, scores.fresh
    if not transfer or not fresh or transfer.value - fresh.value < _MISLEADING_GAP:
        return []
    text = (
        f"Do not read transfer ({percent(transfer.value)}) as robustness: it only replays old "
        f"attacks. Attacked afresh, the new model keeps {percent(fresh.value)}."
    )
    return [Note(text, "warning")]


def shown_sets(
    evaluation: ModelEvaluation, name: str, title: str
) -> tuple[list[ShownSet], dict[str, Where]]:
    """A model's image sets, and what picks out the images behind each of its numbers."""
    fresh, clean, transfer = (f"{title}: {part}" for part in ("fresh attack", "clean", "transfer"))
    sets = []
    if run := evaluation.fresh_run(name):
        sets.append(ShownSet(fresh, run.stage_ref(ATTACKED).key))
    if run := evaluation.clean_run(name):
        sets.append(ShownSet(clean, run.stage_ref(SCORED).key, reference=True))
    for method, run in evaluation.transfer_runs(name).items():
        label = f"{transfer}, {method_named(method).title}"
        sets.append(ShownSet(label, run.stage_ref(SCORED).key, reference=True))
    # Every set whose name begins so: "-" comes just after "," in the order of text.
    replayed = (Condition("set", ">", f"{transfer},"), Condition("set", "<", f"{transfer}-"))
    return sets, {"fresh": where(set=fresh), "clean": where(set=clean), "transfer": replayed}


def rate_cell(rate: Rate | None, images: Where | None = None) -> Cell:
    return rate.cell(images) if rate else Cell("–")


def before_and_after(
    label: str, help: str, rate: Rate | None, old: Rate | None, images: Where
) -> Headline:
    if rate is None:
        return Headline(label, "–", "not measured", help)
    headline = rate.headline(label, help, images)
    return (
        replace(headline, detail=f"was {aligned_percent(old.value)} · {headline.detail}")
        if old
        else headline
    )
