"""The follow-up to KuK: which pattern of cases is the best to retrain with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np
from msgspec import Struct

from fissure.engine.core.wording import percent
from fissure.engine.jobs.children import RunView
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.params import build
from fissure.engine.methods.accuracy import STAGE as SCORED
from fissure.engine.methods.training.evaluation import ORIGINAL, ModelScores
from fissure.engine.methods.training.report import shown_sets
from fissure.engine.results.blocks import Cell, Note, Table, Where
from fissure.engine.results.paired_difference import Correctness, PairedChange
from fissure.engine.workflows.papers import cells
from fissure.engine.workflows.papers.paper import (
    ClaimCheck,
    Departure,
    LayoutItem,
    Paper,
    all_hold,
    register_paper,
)
from fissure.engine.workflows.plans.step_results import StepResults, StepRun
from fissure.engine.workflows.retrain_groups.groups import (
    CONTROL,
    GroupsParams,
    Pattern,
    group_name,
)

_PATTERNS = get_args(Pattern)
_WORTHWHILE = {"clean": 0.005, "transfer": 0.05}  # a check fails if the lead is surely less
# All that the paper reports, which is for NIN alone.
_PUBLISHED = {
    "cifar10-nin": {
        "HL": "best gain, 64% above LL's",
        "LL": "second-best gain",
        "LH": "best calibration rate, 92.3%",
        "DeepFool": "negative gain",
        "Carlini–Wagner": "negative gain",
    }
}


class _GroupSummary(Struct):
    group: str


class _Summary(Struct):
    cases: int
    effective_epsilon: float
    groups: list[_GroupSummary]


@dataclass(frozen=True)
class _RetrainedModel:
    scores: ModelScores
    right: dict[str, Correctness | None]  # on the "clean" and on the "transfer" images
    images: dict[str, Where]

    def cell(self, part: str) -> Cell:
        rate = getattr(self.scores, part)
        return cells.rate(rate, self.images[part]) if rate else cells.NONE

    def over(self, other: "_RetrainedModel", part: str) -> PairedChange | None:
        return PairedChange.pooled([(self.right[part], other.right[part])])


def _right(*runs: RunView | None) -> Correctness | None:
    if sets := [images for run in runs if run and (images := run.stage(SCORED))]:
        right = np.concatenate([images["correct"] for images in sets])
        return Correctness(right, np.concatenate([images.groups for images in sets]))
    return None


def _models(run: StepRun) -> dict[str, _RetrainedModel]:
    evaluation = run.read(build(GroupsParams, run.params).evaluation)
    names = {"Original": ORIGINAL}
    names |= {one.group: group_name(n) for n, one in enumerate(run.summary(_Summary).groups)}
    models = {}
    for title, name in names.items():
        right = {
            "clean": _right(evaluation.clean_run(name)),
            "transfer": _right(*evaluation.transfer_runs(name).values()),
        }
        _, images = shown_sets(evaluation, name, title)
        images = {part: run.relinked_images(conditions) for part, conditions in images.items()}
        models[title] = _RetrainedModel(evaluation.scores(name), right, images)
    return models


def patterns(results: StepResults) -> Iterator[LayoutItem]:
    run = results.run("retrain")
    models = _models(run) if run else {}
    groups = [g if g in _PATTERNS else method_named(g).title for g in results.values["groups"]]
    figures = _PUBLISHED.get(results.subject, {})

    def line(title: str) -> Iterator[Cell]:
        yield Cell(title)
        if model := models.get(title):
            clean, transfer, fresh = map(model.cell, ("clean", "transfer", "fresh"))
            gain = str(model.over(models["Original"], "clean")).replace(" (", "\n(")
            yield from (clean, Cell("–" if title == "Original" else gain), transfer, fresh)
        else:
            yield from [cells.NONE if run else cells.NOT_RUN] * 4
        if figures:
            yield cells.published(figures.get(title))

    header = ("Retrained with", "Accuracy", "Gain", "Calibration rate", "Stricter: fresh attack")
    yield Table(
        "The comparison of patterns",
        "The calibration rate is accuracy on the smallest changes that fooled the original. Almost "
        "any further training undoes those, so compare it with the control, which got clean "
        "images. The fresh attack is made against each new model. Intervals are over images, and "
        "leave out the chance of training.",
        (*header, "Published") if figures else header,
        tuple(tuple(line(title)) for title in ("Original", CONTROL, *groups)),
    )
    if run:
        summary = run.summary(_Summary)
        text = (
            f"Each model got {summary.cases:,} cases. The fresh attack has an L∞ ε of "
            f"{summary.effective_epsilon:.3g}."
        )
        yield Note(text if figures else f"{text} The paper has no figures for this model.")
    yield from _checks(models)


def _checks(models: dict[str, _RetrainedModel]) -> Iterator[ClaimCheck]:
    """Each asks for a lead whose paired 95% interval lies above zero."""
    others = [title for title in models if title not in ("Original", CONTROL)]
    yield _leads("HL gains clearly more accuracy than any other group.", models, "HL", others)
    statement = "LH has a clearly higher calibration rate than any other group."
    yield _leads(statement, models, "LH", others, "transfer")
    yield _leads(
        "Stricter: HL gains clearly more accuracy than the control.", models, "HL", [CONTROL]
    )
    statement = "Stricter: LH has a clearly higher calibration rate than the control."
    yield _leads(statement, models, "LH", [CONTROL], "transfer")


def _leads(
    statement: str,
    models: dict[str, _RetrainedModel],
    title: str,
    rivals: list[str],
    part: str = "clean",
) -> ClaimCheck:
    own = models[title].right[part] if title in models else None
    scores = {name: models[name].right[part] for name in rivals if name != title and name in models}
    rest = {name: score for name, score in scores.items() if score}
    if not (own and rest):
        return ClaimCheck(statement, None)
    leads = {
        name: lead for name, score in rest.items() if (lead := PairedChange.pooled([(own, score)]))
    }
    held = all_hold(lead.exceeds(0, _WORTHWHILE[part]) for lead in leads.values())
    best = min(leads, key=lambda name: leads[name].value)
    figures = f"{title} {percent(own.rate.value)}, {best} {percent(rest[best].rate.value)}"
    doubt = "; too few images to tell" if held is None else ""
    return ClaimCheck(statement, held, f"{figures}: {leads[best]}{doubt}")


register_paper(
    Paper(
        name="kuk-follow-up",
        citation='Zhang, "Uncertainty-Guided Testing and Robustness Enhancement for Deep Learning '
        'Systems"',
        claim="Retraining with HL cases gains the most accuracy, and retraining with LH cases "
        "withstands the most transfer attacks.",
        layouts={"patterns": patterns},
        departures=(
            Departure(
                "Each step adds the Manifold Mixup loss on a batch of the group to the plain loss "
                "on a batch of training images, at a tenth of Adam's usual rate.",
                "The paper speaks of a data set of mixtures, but mixed hidden states cannot be "
                "stored as images. It gives no amounts, epochs or rates.",
            ),
            Departure(
                "All groups have one size and are made from training images, and a control gets "
                "clean ones.",
                "Otherwise size, leaked test images or more training alone could explain a gain.",
            ),
            Departure(
                "The patterns are made by the gradient search, not the genetic one.",
                "On some models the genetic search finds too few HL cases to train on.",
            ),
            Departure(
                "The transfer attacks are the smallest changes of FGSM, DeepFool and a shortened "
                "C&W.",
                "The paper does not name its three.",
            ),
        ),
    )
)
