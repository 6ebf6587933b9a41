"""What RobOT's loop has done so far, and the decisions that follow from it."""

from typing import Literal

from msgspec import Struct

from fissure.engine.core.wording import percent
from fissure.engine.jobs.context import Job
from fissure.engine.methods.training.evaluation import ModelScores
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.robot.params import RobotParams

StopReason = Literal["requirement", "accuracy", "rounds", "seconds", "no-cases"]
STATE = "course"
_ROUNDING = 1e-9


class SelectionCounts(Struct):
    """From the summary of a run of `select`."""

    pool: int
    chosen: int


class Retraining(Struct):
    """One retraining, with one strategy's share of one round's pool."""

    round: int
    strategy: str
    share: float
    pool: int
    cases: int
    scores: ModelScores | None = None  # on the calibration images, once it is trained

    @property
    def name(self) -> str:
        return trial_name(self.round, self.strategy, self.share)

    @property
    def title(self) -> str:
        return f"round {self.round}, {self.strategy} {percent(self.share)}"


def trial_name(round: int, strategy: str, share: float) -> str:
    return f"{round}-{strategy.lower()}-{share!r}"


class LoopState(Struct):
    """The loop's checkpoint. Its figures are from the calibration images, as they decide."""

    original: ModelScores | None = None
    trials: list[Retraining] = []
    rounds: int = 0  # that have ended
    stopped: StopReason | None = None

    def of_round(self, round: int) -> list[Retraining]:
        return [trial for trial in self.trials if trial.round == round]

    def winners(self, params: RobotParams) -> list[Retraining]:
        """The trial that each ended round goes on from."""
        return [self._best(self.of_round(n), params) for n in range(1, self.rounds + 1)]

    def final(self, params: RobotParams) -> Retraining | None:
        """The run's model. It has lost too much accuracy only if the first round did."""
        return self._best(self.winners(params)[::-1], params) if self.rounds else None

    def _best(self, trials: list[Retraining], params: RobotParams) -> Retraining:
        """The best of those that kept their accuracy; of equals, the first."""

        def merit(trial: Retraining) -> tuple[float, ...]:
            scores = trial.scores
            assert scores
            rates = (required(scores, params), scores.fresh, scores.transfer, scores.clean)
            return (self.accurate(scores, params), *(rate.value if rate else 0 for rate in rates))

        return max(trials, key=merit)

    def accurate(self, scores: ModelScores, params: RobotParams) -> bool:
        assert self.original and self.original.clean and scores.clean
        return self.original.clean.value - scores.clean.value <= params.accuracy_loss + _ROUNDING

    def reason_to_stop(self, params: RobotParams, seconds: float) -> StopReason | None:
        scores = self.winners(params)[-1].scores if self.rounds else self.original
        assert scores
        if not self.accurate(scores, params):
            return "accuracy"
        if meets(required(scores, params), params):
            return "requirement"
        if self.rounds == params.rounds:
            return "rounds"
        if self.rounds and params.seconds is not None and seconds >= params.seconds:
            return "seconds"
        return None


def loop_state(job: Job) -> LoopState:
    return job.kept_as(STATE, LoopState) or LoopState()


def required(scores: ModelScores, params: RobotParams) -> Rate | None:
    """The figure that the requirement applies to."""
    return scores.fresh if params.measure == "worst-case" else scores.transfer


def meets(rate: Rate | None, params: RobotParams) -> bool:
    return rate is not None and rate.value >= params.requirement - _ROUNDING
