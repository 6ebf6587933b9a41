"""What a run of RobOT shows: the new model's accuracies, why it stopped, and how it got there."""

from typing import Any

from msgspec.structs import replace

from fissure.engine.core.wording import counted, percent
from fissure.engine.jobs.children import child
from fissure.engine.jobs.context import Job
from fissure.engine.methods.selection.select.method import CHOSEN, pool_of, shared_columns
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary, steering_role
from fissure.engine.methods.training.evaluation import NEW, ORIGINAL, ModelEvaluation
from fissure.engine.methods.training.history import history_of, learning_curves
from fissure.engine.methods.training.lineage import model_made
from fissure.engine.methods.training.report import describe_evaluation, scores_summary, shown_sets
from fissure.engine.results.blocks import (
    Block,
    Gist,
    Headline,
    NextStep,
    Note,
    Result,
    ShownSet,
    where,
)
from fissure.engine.results.columns import Columns
from fissure.engine.workflows.robot import charts
from fissure.engine.workflows.robot.charts import MeasuredModel
from fissure.engine.workflows.robot.params import RobotParams
from fissure.engine.workflows.robot.state import LoopState, Retraining, loop_state, meets, required


class _ShownSets:
    """Gathers the image sets behind the figures that are shown, each set once."""

    def __init__(self, job: Job, sets: tuple[ShownSet, ...]) -> None:
        self.job = job
        self.sets = {shown.key: shown for shown in sets}

    def _add(self, shown: ShownSet) -> None:
        self.sets.setdefault(shown.key, replace(shown, reference=True))

    def measured(
        self, evaluation: ModelEvaluation, trial: Retraining | None, title: str = ""
    ) -> MeasuredModel:
        name = trial.name if trial else ORIGINAL
        title = title or (f"After {trial.title}" if trial else "Original")
        if evaluation.role != "evaluation":
            title += " (calibration)"
        sets, images = shown_sets(evaluation, name, title)
        for shown in sets:
            self._add(shown)
        cases = None
        if trial and (selection := child(self.job, trial.name)):
            self._add(ShownSet(f"Cases of {trial.title}", selection.stage_ref(CHOSEN).key))
            cases = where(set=f"Cases of {trial.title}")
        return MeasuredModel(trial, evaluation.scores(name), images, cases)


def describe(job: Job, params: RobotParams) -> Result:
    state, evaluation = loop_state(job), ModelEvaluation(job, params)
    final = state.final(params) if state.stopped else None
    numbers = describe_evaluation(evaluation, final.name if final else NEW)
    summary = numbers.summary | _summary(evaluation, params, state, final)
    summary |= {"model": model_made(job), **left_out_summary(job)}
    if state.original is None:
        return Result(summary)
    gallery = _ShownSets(job, numbers.sets)
    calibration = ModelEvaluation(job, params, steering_role(job))
    original = gallery.measured(calibration, None)
    tried = [gallery.measured(calibration, trial) for trial in state.trials if trial.scores]
    winners = state.winners(params)
    rounds = charts.by_round([original, *(m for m in tried if m.trial in winners)], params)
    latest = final or (state.trials[-1] if state.trials else None)
    training = learning_curves(history_of(job, latest.name), f": {latest.title}") if latest else []
    compared = _comparison(gallery, evaluation, state, final, [original, *tried])
    plots = [*compared, rounds, *training] if job.run.complete else [*training, rounds, *compared]
    blocks: list[Block] = [*numbers.blocks, *plots, *charts.fol_by_round(_pools(job, state))]
    if tried:
        caption = f"On the {calibration.role} images, which decide what is kept and when to stop."
        blocks.append(charts.trial_table("Every retraining", caption, [original, *tried], winners))
    if calibration.role == "training":
        text = "No images are set aside, so training images stand in for the calibration images."
        blocks.append(Note(text))
    if not numbers.blocks:
        blocks[:0] = [*_opening(job, evaluation, state), _stage_headline(job, params, state)]
    if job.run.complete:
        blocks.insert(0, _conclusion(evaluation, params, state, final))
    return Result(summary, (*blocks, *left_out_notes(job)), tuple(gallery.sets.values()))


def _comparison(
    gallery: _ShownSets,
    evaluation: ModelEvaluation,
    state: LoopState,
    final: Retraining | None,
    calibrated: list[MeasuredModel],
) -> list[Block]:
    """Only the first round's trials all begin from the same model."""
    trials = state.of_round(1)
    models = [m for m in calibrated if m.trial is None or m.trial in trials]
    if len(trials) < 2:
        return []
    if not all(evaluation.fresh_run(trial.name) for trial in trials):
        return [
            charts.by_share(models, part, steering_role(evaluation.job))
            for part in ("fresh", "transfer")
        ]
    # The final model's sets are in the gallery already, under the name that the headlines use.
    models = [
        gallery.measured(evaluation, t, "New model" if t == final else "") for t in (None, *trials)
    ]
    caption = "After one round, on the evaluation images, which had no say in what was kept."
    return [
        *(charts.by_share(models, part, "evaluation") for part in ("fresh", "transfer")),
        charts.trial_table("Strategies and shares", caption, models, []),
    ]


def _pools(job: Job, state: LoopState) -> dict[int, Columns]:
    selections = {trial.round: trial.name for trial in state.trials}
    return {
        number: shared_columns(selection.read(pool_of)[0])
        for number, name in selections.items()
        if (selection := child(job, name))
    }


def _summary(
    evaluation: ModelEvaluation, params: RobotParams, state: LoopState, final: Retraining | None
) -> dict[str, Any]:
    winners = state.winners(params)
    scores = evaluation.scores(final.name if final else ORIGINAL)
    trials = [
        {
            "round": trial.round,
            "strategy": trial.strategy,
            "share": trial.share,
            "pool": trial.pool,
            "cases": trial.cases,
            "kept": trial in winners,
            "calibration": scores_summary(trial.scores) if trial.scores else None,
            "evaluation": (
                scores_summary(evaluation.scores(trial.name))
                if evaluation.fresh_run(trial.name)
                else None
            ),
        }
        for trial in state.trials
    ]
    return {
        "rounds": state.rounds,
        "stopped": state.stopped,
        "requirement_met": meets(required(scores, params), params) if scores.fresh else None,
        "final_round": final.round if final else None,
        "cases": sum(trial.cases for trial in winners[: final.round if final else 0]),
        "trials": trials,
    }


def _opening(job: Job, evaluation: ModelEvaluation, state: LoopState) -> list[Block]:
    """For as long as no new model has been scored on the evaluation images."""
    if not job.run.complete:
        done = counted(state.rounds, "round")
        return [Gist(f"After {done} of retraining, no new model has had its final test yet.")]
    met = state.stopped == "requirement"
    why = "it already meets the requirement" if met else "nothing was found that fools it"
    step = NextStep(
        "Audit the model for a verdict.",
        "The audit attacks it in more ways, and tries poor images too.",
        method="audit",
        settings={"epsilon": evaluation.params.epsilon, "norm": evaluation.params.norm},
        button="Audit…",
    )
    return [Gist(f"The model was not retrained, because {why}."), step]


def _stage_headline(job: Job, params: RobotParams, state: LoopState) -> Headline:
    if job.run.complete:
        return Headline("New model", "none", "there was nothing to retrain")
    if state.stopped:
        return Headline("Rounds", f"{state.rounds}", "the new model is being scored")
    return Headline("Round", f"{state.rounds + 1}", f"of at most {params.rounds}")


def _conclusion(
    evaluation: ModelEvaluation, params: RobotParams, state: LoopState, final: Retraining | None
) -> Note:
    why = _why_it_stopped(params, state, final)
    rate = required(evaluation.scores(final.name if final else ORIGINAL), params)
    if rate is None:
        return Note(f"No attack fooled the original, so transfer has no figure. {why}", "warning")
    met, (low, high) = meets(rate, params), rate.bounds()
    unsure = low < params.requirement < high
    doubt = ", though that is too close to be sure" if unsure else ""
    fresh = params.measure == "worst-case"
    text = (
        f"The requirement of {percent(params.requirement)} "
        f"{'under a fresh attack' if fresh else 'transfer'} is {'met' if met else 'not met'}, at "
        f"{percent(rate.value)}{doubt}. {why}"
    )
    if fresh and not met and state.stopped == "rounds":
        text += " Raise “Rounds” or “Images per round”; adversarial training usually gets further."
    if final and final.scores and not state.accurate(final.scores, params):
        return Note(text, "bad")
    return Note(text, "good" if met and not unsure else "warning")


def _why_it_stopped(params: RobotParams, state: LoopState, final: Retraining | None) -> str:
    rounds = counted(state.rounds, "round")
    if state.stopped == "requirement" and not final:
        return "The original meets the requirement on the calibration images, so it was left alone."
    points = f"{100 * params.accuracy_loss:g} points"
    because = {
        "requirement": "the calibration images met the requirement",
        "accuracy": f"clean accuracy on the calibration images fell by more than {points}",
        "rounds": "no more were allowed",
        "seconds": "its time was up",
        "no-cases": "no case was found that fools the model",
    }[str(state.stopped)]
    earlier = final and final.round < state.rounds
    kept = (
        f" The model of round {final.round} was the best, and is kept." if final and earlier else ""
    )
    return f"The loop stopped after {rounds}: {because}.{kept}"
