"""Which of the given images a generator searches, where it cannot afford them all."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import torch

from fissure.engine.core.progress import Work, with_note
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.random_rows import random_part
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About
from fissure.engine.methods.scored_images import scored
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.results.blocks import Note

SeedChoice = Literal["random", "least-sure"]

MostSeedsKey = Annotated[
    int | None,
    About(
        "Most seeds",
        "How many of the images are searched; 0 searches all. Auto is all, or as many as take a "
        "few minutes if the model is costly.",
        low=0,
    ),
]
SeedChoiceKey = Annotated[
    SeedChoice,
    About(
        "Choice of seeds",
        "Where not all images are searched: a random sample, whose rates stand for the rest, or "
        "those that the model gets right most narrowly, which yield more cases.",
        advanced=True,
    ),
]

_CHOSEN = "chosen-seeds"
_CANDIDATES_PER_SEED = 100  # scoring more would cost as much as the search


def choose_seeds(job: Job, most: int | None, choice: SeedChoice) -> Work[None]:
    """Makes the choice that `searched_seeds` gives, once for the run."""
    given = job.seeds
    if not most or most >= len(given) or job.kept_as(_CHOSEN, list[int]) is not None:
        return
    drawn = most if choice == "random" else most * _CANDIDATES_PER_SEED
    rows = random_part(len(given), drawn, "seeds", job.run.seed)
    if choice == "least-sure":
        candidates = given.take(rows)
        logits = (yield from with_note(scored(job, candidates), "Choosing seeds")).logits
        rows = rows[least_sure(logits, candidates.labels, candidates.groups)[:most]]
    job.keep(_CHOSEN, Record(rows.tolist()))


def least_sure(logits: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The rows with right answers, narrowest first, then the wrong ones. Copies come last."""
    odds = log_odds_loss(torch.from_numpy(logits), torch.from_numpy(labels).long()).numpy()
    wrong = logits.argmax(1) != labels
    order = np.lexsort((-odds, wrong))
    copy = np.ones(len(order), bool)
    copy[np.unique(groups[order], return_index=True)[1]] = False
    return order[np.lexsort((copy, wrong[order]))]


def searched_seeds(job: Job) -> ImageSet:
    rows = job.kept_as(_CHOSEN, list[int])
    return job.seeds if rows is None else job.seeds.take(np.array(rows, np.int64))


def passed_over(job: Job) -> int:
    """How many of the given images were not chosen."""
    rows = job.kept_as(_CHOSEN, list[int])
    return 0 if rows is None else len(job.seeds) - len(rows)


def seeds_in_words(job: Job, count: int, choice: SeedChoice) -> str:
    """As in "3 of the 5 images that the model got right"."""
    images = "image" if count == 1 else "images"
    if not passed_over(job):
        return f"{count:,} {images} that the model got right"
    if choice == "random":
        return f"{count:,} sampled {images} that the model got right"
    return f"{count:,} {images} that the model got right most narrowly"


def choice_notes(job: Job, choice: SeedChoice) -> Iterator[Note]:
    if not (left := passed_over(job)):
        return
    counts = f"{len(job.seeds) - left:,} of the {len(job.seeds):,} images"
    if choice == "random":
        text = f"A random {counts} were searched."
    else:
        text = (
            f"Only {counts} were searched, chosen because the model gets them right narrowly. "
            "They yield more cases than others would, so these rates do not stand for the rest."
        )
    yield Note(f"{text} For more, raise “Most seeds”.")
