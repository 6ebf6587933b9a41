"""The result of a data check."""

from collections.abc import Iterator

import msgspec

from fissure.engine.core.wording import counted
from fissure.engine.jobs.context import Job
from fissure.engine.methods.data_check.state import DOUBTFUL_LABEL, ODD, SCOPE, STAGE, Scope, faults
from fissure.engine.methods.data_check.summary import DataCheckSummary
from fissure.engine.results.blocks import (
    Block,
    Condition,
    Finding,
    Gist,
    Headline,
    NextStep,
    Note,
    Result,
    Where,
    where,
)

COPIES = (Condition("duplicate_of", "≥", 0),)
DOUBTFUL_LABELS = (Condition("label_doubt", "≥", DOUBTFUL_LABEL),)
ODD_PICTURES = (Condition("oddness", "≥", ODD), *where(blank=False))
TO_REVIEW = where(to_review=True)


def describe(job: Job, params: object) -> Result:
    images, scope = job.stage(STAGE), job.kept_as(SCOPE, Scope)
    if images is None or scope is None:
        return Result()
    counts = {kind: int(rows.sum()) for kind, rows in faults(images.columns).items()}
    found = DataCheckSummary(
        images=len(images),
        duplicates=counts["duplicates"],
        conflicting=counts["conflicting"],
        in_training=counts["in_training"] if scope.compared_with_training else None,
        doubtful_labels=counts["doubtful_labels"] if job.data.labelled else None,
        blank=counts["blank"],
        odd=counts["odd"],
        to_review=int(images["to_review"].sum()),
    )
    blocks: list[Block] = [_gist(found), _advice(job, found), *_headlines(found), *_findings(found)]
    blocks += _limits(found, scope)
    return Result(msgspec.structs.asdict(found), tuple(blocks), (job.shown(STAGE, images),))


def _headlines(found: DataCheckSummary) -> list[Headline]:
    def headline(
        label: str, count: int | None, help: str, images: Where, why: str = ""
    ) -> Headline:
        if count is None:
            return Headline(label, "not checked", why, help)
        return Headline(label, f"{count:,}", f"of {counted(found.images, 'image')}", help, images)

    return [
        headline(
            "Doubtful labels",
            found.doubtful_labels,
            "The model and like images speak for another class. Only a person can tell.",
            DOUBTFUL_LABELS,
            "the images have no labels",
        ),
        headline("Copies", found.duplicates, "Pictures that occur earlier in the set too.", COPIES),
        headline(
            "Also in training",
            found.in_training,
            "Pictures that the model has learnt, which make it look better than it is.",
            where(in_training=True),
            "there are no training images",
        ),
        headline("Blank", found.blank, "Pictures that show no shape at all.", where(blank=True)),
        headline("Odd", found.odd, "Pictures that are very unlike the rest.", ODD_PICTURES),
    ]


def _gist(found: DataCheckSummary) -> Gist:
    images = counted(found.images, "image")
    if not found.to_review:
        unchecked = ", but they have no labels to check" * (found.doubtful_labels is None)
        return Gist(f"The check leaves nothing to look into among the {images}{unchecked}.")
    kinds = {
        "wrongly labelled": found.doubtful_labels or found.conflicting,
        "repeated": found.duplicates,
        "known from training": found.in_training,
        "blank": found.blank,
        "out of place": found.odd,
    }
    faults = " or ".join(kind for kind, count in kinds.items() if count) or "at fault"
    return Gist(f"{found.to_review:,} of the {images} may be {faults}.", TO_REVIEW)


def _advice(job: Job, found: DataCheckSummary) -> Block:
    if found.to_review:
        evidence = "Only a person can tell."
        text = "Look at the doubtful images, and correct or exclude those that are wrong."
        return NextStep(text, evidence, TO_REVIEW, review=True, button="Review the images…")
    if job.run.parent:  # an audit quotes this
        return Note("Nothing was found that still needs a look.", "good")
    return NextStep("Audit the model on these images.", "", method="audit", button="Audit it…")


def _findings(found: DataCheckSummary) -> Iterator[Finding]:
    def are(count: int, noun: str) -> str:
        return f"{counted(count, noun)} {'is' if count == 1 else 'are'}"

    if found.conflicting:
        text = f"{are(found.conflicting, 'image')} also in the set under another label."
        yield Finding(text, where(conflicting=True))
    if found.doubtful_labels:
        text = f"{are(found.doubtful_labels, 'label')} in doubt: another class may be right."
        yield Finding(text, DOUBTFUL_LABELS, "label_doubt", descending=True)
    if found.in_training:
        text = f"The model was trained on {found.in_training:,} of these images."
        yield Finding(text, where(in_training=True))
    if found.odd:
        text = f"{are(found.odd, 'picture')} very unlike the rest."
        yield Finding(text, ODD_PICTURES, "oddness", descending=True)


def _limits(found: DataCheckSummary, scope: Scope) -> Iterator[Note]:
    if not scope.compared_with_training:
        yield Note(
            "There are no training images to compare with, so nothing shows whether the model has "
            "learnt some of these. Add them to the project to find out."
        )
    if found.doubtful_labels is None:
        yield Note("The images have no labels, so none could be checked.")
    elif not scope.second_opinion:
        yield Note(
            "The classes have too few images to compare them with each other, so doubt about a "
            "label rests on the model's own answer."
        )
    elif not scope.has_features:
        yield Note("The model does not show its layers, so images were compared by its answers.")
    if not scope.altered_sought:
        yield Note(
            "The images share a scene, as under a fixed camera, so small differences matter. "
            "Cropped, mirrored and turned copies were not sought."
        )
