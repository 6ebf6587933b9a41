"""Answers the questions about an image, for a run and for the window alike."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.devices import keyed_generator
from fissure.engine.core.errors import ConsentNeeded, DamagedProject, UserError
from fissure.engine.core.progress import Steps, Work, within
from fissure.engine.jobs.context import Job
from fissure.engine.methods.ask.attack import QuickAttack
from fissure.engine.methods.ask.changes import changed
from fissure.engine.methods.ask.detector import Screen, detector_run, quick_screen, screen_of
from fissure.engine.methods.ask.params import AskParams
from fissure.engine.methods.ask.pictures import thumbnail_of
from fissure.engine.methods.ask.similar import most_like
from fissure.engine.methods.ask.state import (
    Answer,
    Conditions,
    Finding,
    Question,
    Subject,
    Turn,
    Unanswered,
)
from fissure.engine.methods.attacks.eot import consensus, is_random
from fissure.engine.methods.corruptions.damage import Chance
from fissure.engine.methods.corruptions.kinds import NAMED, SEVERITIES, applicable
from fissure.engine.models.info import ModelInfo

_LIKELIEST = 5


def questions_for(model: ModelInfo) -> tuple[Question, ...]:
    """The cheapest first. Without gradients, an attack takes hundreds of guesses."""
    if "gradients" in model.capabilities:
        return "smallest", "conditions", "detector", "similar"
    return "conditions", "detector", "similar", "smallest"


class Asker:
    """It stores nothing of its own, and may serve for one image after another."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._screen: Screen | None = None

    @cached_property
    def _attack(self) -> QuickAttack:
        return QuickAttack(self.job)

    def answer(self, pixels: np.ndarray) -> Answer:
        return self._answer(self._placed(pixels))

    def tried(self, subject: Subject, params: AskParams, before: Answer) -> Steps[np.ndarray]:
        """The image with the changes of a try. An attack leads away from the answer `before`."""
        image = self._placed(subject.pixels)
        image = changed(image, params, self._chance(image), self.job.info)
        if params.levels:
            image = yield from self._attack.on(image, before.prediction, params.levels)
        return image[0].cpu().numpy()

    def find(self, question: Question, subject: Subject) -> Work[Finding]:
        """What cannot be asked of this model, or of this project, says why."""
        image = self._placed(subject.pixels)
        try:
            match question:
                case "smallest":
                    return (yield from within(self._attack.smallest(image, self._answer), 0, 1))
                case "conditions":
                    return (yield from within(self._conditions(image), 0, 1))
                case "detector":
                    screen = yield from self._current_screen()
                    return (yield from within(screen.examine(image), 1, 1))
                case "similar":
                    return (yield from most_like(self.job, subject))
        except (ConsentNeeded, DamagedProject):
            raise
        except UserError as refusal:
            return Unanswered(str(refusal))

    def _current_screen(self) -> Work[Screen]:
        run = detector_run(self.job)
        if self._screen is None or self._screen.run != (run.id if run else None):
            self._screen = yield from screen_of(self.job, run) if run else quick_screen(self.job)
        return self._screen

    def _conditions(self, image: Tensor) -> Steps[Conditions]:
        """Each kind of damage is made harsher until it turns the answer."""
        kinds, size = applicable(None, self.job.info), self.job.model.batch_size
        prediction, chance = self._answer(image).prediction, self._chance(image)
        turns: dict[str, Turn] = {}
        for done, severity in enumerate(SEVERITIES):
            standing = [kind for kind in kinds if kind not in turns]
            for start in range(0, len(standing), size):
                yield (done + start / len(standing)) / len(SEVERITIES)
                some = standing[start : start + size]
                damaged = torch.cat([NAMED[kind].apply(image, severity, chance) for kind in some])
                for kind, pixels, answer in zip(some, damaged, self._answers(damaged), strict=True):
                    if answer.prediction != prediction:
                        turns[kind] = Turn(
                            kind, severity, answer, thumbnail_of(pixels.cpu().numpy())
                        )
        return Conditions(kinds, tuple(turns.values()))

    def _placed(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels[None].copy()).to(self.job.device)

    def _chance(self, image: Tensor) -> Chance:
        """The same draws every time, so that a slider changes the strength and nothing else."""
        random = keyed_generator(torch.device("cpu"), self.job.run.seed, "damage")
        return Chance.drawn(image, [random], self.job.info.on_grey)

    def _answer(self, image: Tensor) -> Answer:
        return self._answers(image)[0]

    def _answers(self, images: Tensor) -> list[Answer]:
        model = self.job.quick_model
        logits = consensus(model, images)[0] if is_random(model, images) else model.logits(images)
        shares = logits.cpu().double().softmax(1).nan_to_num().numpy()
        likeliest = np.argsort(-shares, axis=1, kind="stable")[:, :_LIKELIEST]
        return [
            Answer(tuple(classes.tolist()), tuple(row[classes].tolist()))
            for row, classes in zip(shares, likeliest, strict=True)
        ]
