"""The attack behind a try's ε, and the search for the least ε that turns the answer."""

from collections.abc import Callable

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.jobs.context import Batch, Job
from fissure.engine.methods.ask.state import Answer, SmallestChange
from fissure.engine.methods.attacks.base import AttackParams, Search, attack_batch
from fissure.engine.methods.attacks.epsilon import usual_epsilon
from fissure.engine.methods.attacks.pgd import PgdParams, pgd
from fissure.engine.methods.attacks.square.method import SquareParams, square
from fissure.engine.methods.attacks.threat_model import LEVELS
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count

_STEPS = (10, 10, 40)  # on ResNet-18, at least, and at most
_QUERIES = (60, 60, 500)
_REACH = 4  # times the usual ε


def usual_levels(model: ModelInfo) -> int:
    return round(usual_epsilon(model, "linf") * LEVELS)


def most_levels(model: ModelInfo) -> int:
    return min(_REACH * usual_levels(model), LEVELS)


class QuickAttack:
    """A brief PGD, or Square for a model without gradients. The same ε gives the same image."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._by_trial = "gradients" not in job.info.capabilities
        self._effort = affordable_count(job.model, *(_QUERIES if self._by_trial else _STEPS))

    def on(self, image: Tensor, prediction: int, levels: int) -> Steps[Tensor]:
        """The first change that turns the answer from `prediction`, or else the last one tried."""
        job, epsilon = self._job, levels / LEVELS
        search: Search = square if self._by_trial else pgd
        params: AttackParams = (
            SquareParams(epsilon=epsilon, queries=self._effort)
            if self._by_trial
            else PgdParams(epsilon=epsilon, steps=self._effort)
        )
        batch = Batch(
            image, torch.tensor([prediction], device=job.device), job.draws(range(1), "ε"), {}
        )
        found = yield from attack_batch(search, job.quick_model, params.settled(job.info), batch)
        attacked = found["images"]
        assert isinstance(attacked, Tensor)
        return attacked

    def smallest(self, image: Tensor, answer: Callable[[Tensor], Answer]) -> Steps[SmallestChange]:
        """Doubles the usual ε until the answer turns, then halves the gap to the last failure."""
        prediction, most = answer(image).prediction, most_levels(self._job.info)
        failed, worked, turned_to = 0, None, None
        levels = usual_levels(self._job.info)
        while failed < levels != worked:
            after = answer((yield from holding_at(None, self.on(image, prediction, levels))))
            if after.prediction == prediction:
                failed = levels
            else:
                worked, turned_to = levels, after
            levels = min(2 * levels, most) if worked is None else (failed + worked) // 2
        return SmallestChange(worked, most, turned_to, self._by_trial)
