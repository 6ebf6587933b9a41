"""The `accuracy` method measures clean accuracy: in all, for each class, and by confidence."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.progress import Steps, Work
from fissure.engine.core.wording import counted, how_sure
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.method import Method, Step, register
from fissure.engine.jobs.params import Params
from fissure.engine.jobs.review_marks import with_unmarked
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.alarms import (
    AlarmClassKey,
    Alarms,
    AlarmThresholdKey,
    named_class,
    probability_columns,
)
from fissure.engine.methods.reliability import Reliability
from fissure.engine.methods.scored_images import Scorer
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import (
    Bars,
    Block,
    ColourRole,
    Gist,
    Group,
    Headline,
    Heatmap,
    NextStep,
    Note,
    Picture,
    Pictures,
    Result,
    Where,
    where,
)
from fissure.engine.results.stats import Rate

STAGE = "predictions"
_MOST_CLASSES_DRAWN = 20
_MOST_CONFUSIONS = 10
_MOST_PICTURES = 12


@dataclass(frozen=True, kw_only=True)
class AccuracyParams(Params):
    alarm_class: AlarmClassKey = None
    alarm_threshold: AlarmThresholdKey = 0.5

    def settled(self, model: ModelInfo) -> Self:
        named_class(self.alarm_class, model)
        return self


def _answers_of(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    prediction = logits.argmax(1)
    confidence = logits.softmax(1).amax(1)
    return {"prediction": prediction, "correct": prediction == labels, "confidence": confidence}


def answer_columns(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The columns that `OrdinaryEvidence` reads."""
    return _answers_of(logits, labels) | probability_columns(logits)


def predict(model: Classifier, batch: Batch) -> Steps[Findings]:
    yield None
    return _answers_of(model.logits(batch.images), batch.labels)


def _score(model: Classifier, batch: Batch) -> Steps[Findings]:
    yield None
    return answer_columns(model.logits(batch.images), batch.labels)


def _look_up(scorer: Scorer, rows: np.ndarray, batch: Batch) -> Steps[Findings]:
    pixels = batch.images if batch.images.numel() else None
    found = yield from scorer.rows(rows[batch.columns["source"]], pixels)
    return answer_columns(torch.from_numpy(found.logits), batch.labels.cpu())


def score_unchanged(job: Job) -> Work[ImageSet]:
    """Stores the run's images with their `answer_columns`, as its stage `STAGE`."""
    images = job.seeds if job.inputs.narrowed else job.included()
    if job.inputs.sets or job.workspace.cluster:  # neither can use what the project keeps
        return (yield from job.per_image(STAGE, images, partial(_score, job.model)))
    scorer = Scorer(job, images)
    # Shards without pixels leave the decoding to the scorer, which skips images with kept answers.
    # Those with pixels are decoded ahead, while a GPU computes.
    no_pixels = replace(images.bank, read=lambda rows: np.empty((len(rows), 0, 0, 0), np.float32))
    bank = images.bank if is_gpu(job.device) and not scorer.is_kept().any() else no_pixels
    shards = replace(images, bank=bank, columns={"source": images.source})
    rows = np.zeros(images.source.max(initial=0) + 1, np.int64)
    rows[images.source] = np.arange(len(images))
    look_up = partial(_look_up, scorer, rows)
    return (yield from job.per_image(STAGE, shards, look_up, shard_size=scorer.part_size))


def work(job: Job, params: AccuracyParams) -> Work[None]:
    yield from score_unchanged(job)


def describe(job: Job, params: AccuracyParams) -> Result:
    images = job.stage(STAGE)
    if images is None:
        return Result()
    accuracy = Rate.of(images["correct"], images.groups)
    duplicates = _duplicates(images)
    summary = {"images": len(images), "duplicates": duplicates, **accuracy.summary("accuracy")}
    shown = (job.shown(STAGE, images),)
    if not job.data_of(images).labelled and not job.inputs.sets:
        unknown = Headline("Clean accuracy", "unknown", "the images have no labels")
        text = (
            f"The model has answered on {counted(len(images), 'image')}, but without labels "
            "nothing shows how many of its answers are right."
        )
        opening: list[Block] = [Gist(text), *_next_steps(job)]
        return Result(summary, (*opening, unknown, _answers(images, job.info)), shown)
    help = "The share of the images, those for calibration included, that the model gets right."
    right = accuracy.headline("Clean accuracy", help, where(correct=True))
    unmarked = job.marks_of(shown[0].key, images) == ""
    if not unmarked.all():
        right = with_unmarked(right, Rate.of(images["correct"][unmarked], images.groups[unmarked]))
    wrong = Rate.of(~images["correct"], images.groups).headline(
        "Mistakes", "The images that the model gets wrong as they are.", where(correct=False)
    )
    blocks: list[Block] = [_gist(job, images, accuracy), *_next_steps(job), right, wrong]
    if accuracy.hits < accuracy.total:
        blocks.append(_surest_mistakes(images, job.info))
    if duplicates:
        text = (
            f"Images that are copies or near copies of others here: {duplicates:,}. All are "
            "scored, and an image with its copies counts as one in the intervals."
        )
        blocks.append(Note(text))
    evidence = OrdinaryEvidence.of(images, job.info, params.alarm_class, params.alarm_threshold)
    return Result(summary | evidence.summary(), (*blocks, *evidence.blocks()), shown)


def _gist(job: Job, images: ImageSet, accuracy: Rate) -> Gist:
    subject = "The model" if job.run.complete else "So far, the model"
    mistakes = where(correct=False) if accuracy.hits < accuracy.total else None
    does = "is right on" if job.data_of(images).labelled else "gives its first answer for"
    text = f"{subject} {does} {accuracy.hits:,} of {counted(accuracy.total, 'image')}"
    if job.inputs.sets:
        text += f" that another run {'changed' if SetRef(images.bank.key).run else 'chose'}"
    return Gist(f"{text}.", mistakes)


def _next_steps(job: Job) -> list[NextStep]:
    if not job.run.complete:
        return []
    text = "Find out what it can be trusted with."
    why = "An audit also tries poor images and an attacker."
    return [NextStep(text, why, method="audit", button="Audit it…")]


def _surest_mistakes(images: ImageSet, model: ModelInfo) -> Pictures:
    wrong = np.flatnonzero(~images["correct"])
    surest = wrong[np.argsort(-images["confidence"][wrong], kind="stable")[:_MOST_PICTURES]]
    pictures = []
    for row in surest:
        answer, sure = int(images["prediction"][row]), float(images["confidence"][row])
        pictures.append(
            Picture(
                f"Taken for {model.class_names[answer]}",
                f"Labelled {model.class_names[images.labels[row]]}\n{how_sure(sure)}",
                shown=where(source=int(images.source[row]), prediction=answer),
                images=where(correct=False),
            )
        )
    part = f" These are {len(surest)} of {len(wrong):,}." if len(wrong) > len(surest) else ""
    caption = f"The mistakes that it is surest of come first.{part}"
    return Pictures("Images that the model gets wrong", caption, tuple(pictures))


@dataclass(frozen=True)
class Confusion:
    label: int
    prediction: int
    rate: Rate  # among the images of the true class

    @property
    def images(self) -> Where:
        return where(label=self.label, prediction=self.prediction)


@dataclass(frozen=True)
class OrdinaryEvidence:
    """What unchanged images say of a model, besides its accuracy."""

    images: ImageSet
    model: ModelInfo
    by_class: dict[int, Rate]
    confusions: tuple[Confusion, ...]  # the commonest, in that order
    reliability: Reliability | None
    alarms: Alarms | None  # for two classes

    @classmethod
    def of(
        cls,
        images: ImageSet,
        model: ModelInfo,
        alarm_class: str | None = None,
        alarm_threshold: float = 0.5,
    ) -> "OrdinaryEvidence":
        """`images` have the `answer_columns`, as any part of this method's stage has."""
        return cls(
            images,
            model,
            _class_rates(images, images["correct"]),
            _commonest_confusions(images),
            Reliability.of(images),
            Alarms.of(images, model, alarm_class, alarm_threshold),
        )

    def summary(self) -> dict[str, Any]:
        names = self.model.class_names
        return {
            "by_class": [
                {"class": names[label], "images": rate.total, **rate.summary("accuracy")}
                for label, rate in self.by_class.items()
            ],
            "confusions": [
                {"class": names[c.label], "taken_for": names[c.prediction], "images": c.rate.hits}
                for c in self.confusions
            ],
            "calibration": self.reliability.summary() if self.reliability else None,
            "alarms": self.alarms.summary() if self.alarms else None,
        }

    def blocks(self) -> tuple[Block, ...]:
        images, model = self.images, self.model
        blocks: list[Block] = [
            confusion_matrix(images, model),
            accuracy_by_class("Accuracy of each class", images, images["correct"], model, "clean"),
        ]
        if self.reliability:
            blocks = [self.reliability.note(), *blocks, self.reliability.curve()]
        return (*blocks, self.alarms.block()) if self.alarms else tuple(blocks)


def _class_rates(images: ImageSet, right: np.ndarray) -> dict[int, Rate]:
    members = ((c, images.labels == c) for c in np.unique(images.labels).tolist())
    return {c: Rate.of(right[rows], images.groups[rows]) for c, rows in members}


def _commonest_confusions(images: ImageSet) -> tuple[Confusion, ...]:
    labels, answers, wrong = images.labels, images["prediction"], ~images["correct"]
    pairs = Counter(zip(labels[wrong].tolist(), answers[wrong].tolist(), strict=True))
    return tuple(
        Confusion(c, taken, Rate.of(answers[labels == c] == taken, images.groups[labels == c]))
        for (c, taken), _ in pairs.most_common(_MOST_CONFUSIONS)
    )


def _duplicates(images: ImageSet) -> int | None:
    """How many of the source images repeat another. None if they have not been searched."""
    if images.source_groups is None:
        return None
    return len(np.unique(images.source)) - len(np.unique(images.groups))


def _answers(images: ImageSet, model: ModelInfo) -> Bars:
    commonest = Counter(images["prediction"].tolist()).most_common(_MOST_CLASSES_DRAWN)
    return Bars(
        "The commonest answers",
        "What the model takes the images to be. Methods treat these answers as the labels.",
        "Prediction",
        "Images",
        tuple(Group(model.class_names[c], where(prediction=c), "clean") for c, _ in commonest),
        tuple(count for _, count in commonest),
        tuple(f"{count:,} of {len(images):,}" for _, count in commonest),
    )


def confusion_matrix(images: ImageSet, model: ModelInfo) -> Heatmap:
    pairs = np.stack([images.labels, images["prediction"]], 1)
    classes, title = np.arange(model.classes), "Confusion matrix"
    if model.classes > _MOST_CLASSES_DRAWN:
        mistakes = pairs[pairs[:, 0] != pairs[:, 1]]
        confused, counts = np.unique(
            mistakes if len(mistakes) else pairs, axis=0, return_counts=True
        )
        commonest = dict.fromkeys(confused[np.argsort(-counts, kind="stable")].ravel().tolist())
        classes = np.sort(list(commonest)[:_MOST_CLASSES_DRAWN])
        title += f" (the {len(classes)} most confused classes)"
    shown = np.searchsorted(classes, pairs[np.isin(pairs, classes).all(1)])
    cells, counts = np.unique(shown, axis=0, return_counts=True)
    return Heatmap(
        title,
        "Right answers lie on the diagonal; every other cell is one kind of mistake.",
        "Prediction",
        "True class",
        tuple(Group(model.class_names[c], where(label=c)) for c in classes.tolist()),
        tuple(Group(model.class_names[c], where(prediction=c)) for c in classes.tolist()),
        tuple((r, c, n) for (r, c), n in zip(cells.tolist(), counts.tolist(), strict=True)),
    )


def accuracy_by_class(
    title: str,
    images: ImageSet,
    right: np.ndarray,
    model: ModelInfo,
    colour_role: ColourRole = "adversarial",
) -> Bars:
    rates = _class_rates(images, right)
    classes = list(rates)
    if len(classes) > _MOST_CLASSES_DRAWN:
        classes = sorted(classes, key=lambda c: rates[c].value)[:_MOST_CLASSES_DRAWN]
        title += f" (the {len(classes)} weakest)"
    return Bars(
        title,
        "A short bar is a weak class.",
        "True class",
        "Accuracy (%)",
        tuple(Group(model.class_names[c], where(label=c), colour_role) for c in classes),
        tuple(100 * rates[c].value for c in classes),
        tuple(str(rates[c]) for c in classes),
        (0, 100),
    )


register(
    Method(
        name="accuracy",
        title="Clean accuracy",
        step=Step.SET_UP,
        about="Scores every imported image as it is, and shows which classes are confused.",
        params=AccuracyParams,
        work=work,
        describe=describe,
        is_baseline=True,
        explains_missing_labels=True,
    )
)
