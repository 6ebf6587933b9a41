"""The retrained models side by side, each against the original and the control."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fissure.engine.core.wording import aligned_percent, counted
from fissure.engine.jobs.context import Job
from fissure.engine.methods.accuracy import STAGE as SCORED
from fissure.engine.methods.training.datasets import left_out_notes, left_out_summary, steering_role
from fissure.engine.methods.training.evaluation import (
    ORIGINAL,
    ModelEvaluation,
    ModelScores,
    accuracy_in,
)
from fissure.engine.methods.training.history import history_of, learning_curves
from fissure.engine.methods.training.lineage import model_made
from fissure.engine.methods.training.outcome import comparing_step, hardening_step
from fissure.engine.methods.training.report import (
    rate_cell,
    scores_summary,
    shown_sets,
    transfer_warning,
)
from fissure.engine.results.blocks import (
    Bars,
    Block,
    Cell,
    Gist,
    Group,
    Headline,
    Note,
    Result,
    Table,
    Where,
)
from fissure.engine.results.paired_difference import PairedChange
from fissure.engine.workflows.retrain_groups.groups import (
    GroupLineup,
    GroupsParams,
    group_name,
    made_so_far,
)

_SHORT_CUTS = (
    "Unlike in the paper, only the last block and the head were trained, and the smallest changes "
    "were sought less finely. For more, turn off “Short cuts”, and raise “Cases in a group” and "
    "“Images attacked”."
)


@dataclass(frozen=True)
class _GroupResult:
    title: str
    name: str
    scores: ModelScores
    gain: PairedChange  # in clean accuracy, over the original
    over_control: PairedChange
    images: dict[str, Where]


def _change(evaluation: ModelEvaluation, before: str, after: str) -> PairedChange:
    runs = (evaluation.clean_run(before), evaluation.clean_run(after))
    old, new = (images for run in runs if run and (images := run.stage(SCORED)))
    return PairedChange.of(old["correct"], new["correct"], old.groups)


def describe(job: Job, params: GroupsParams) -> Result:
    lineup, evaluation = job.kept_as("lineup", GroupLineup), params.evaluation(job)
    sets, original = shown_sets(evaluation, ORIGINAL, "Original")
    if lineup is None:
        early = (*_before_any(evaluation, original), *_cases_found(job, params))
        return Result({"groups": []}, early, tuple(sets))
    rows: list[_GroupResult] = []
    curves: list[Block] = []
    for number, group in enumerate(lineup.groups):
        name = group_name(number)
        if not (scores := evaluation.scores(name)).fresh:
            curves = learning_curves(history_of(job, name), f": {group.title}")
            break
        own, images = shown_sets(evaluation, name, group.title)
        changes = _change(evaluation, ORIGINAL, name), _change(evaluation, group_name(0), name)
        rows.append(_GroupResult(group.title, name, scores, *changes, images))
        sets += own
    summary = {
        "cases": lineup.size,
        "groups": [_summary(job, evaluation, row) for row in rows],
        "too_few": lineup.too_few,
        "original": scores_summary(evaluation.scores(ORIGINAL)),
        "effective_epsilon": params.threat_model.epsilon,
        "model": model_made(job),
        **left_out_summary(job),
    }
    blocks: list[Block] = [*_opening(evaluation, rows, original), *_headlines(rows), *curves]
    if rows:
        blocks += [_table(rows, evaluation, original, lineup.size), *_bars(rows)]
    else:
        blocks += _cases_found(job, params)
    blocks += _notes(job, lineup, rows)
    if params.short_cuts:
        blocks.append(Note(_SHORT_CUTS))
    return Result(summary, tuple(blocks), tuple(replace(one, reference=True) for one in sets))


def _before_any(evaluation: ModelEvaluation, original: dict[str, Where]) -> list[Block]:
    if not (clean := evaluation.scores(ORIGINAL).clean):
        return []
    text = f"The original gets {clean.counts()} images right, and no group has been tried yet."
    help = "The share of the unchanged evaluation images that the model gets right before training."
    headline = clean.headline("Original's clean accuracy", help, original["clean"])
    return [Gist(text, original["clean"]), headline]


def _cases_found(job: Job, params: GroupsParams) -> list[Block]:
    """Making the groups is a good part of the run, and no model has been trained by then."""
    rows = tuple((Cell(one.title), Cell(f"{one.found:,}")) for one in made_so_far(job, params))
    caption = (
        f"{len(rows)} of {counted(len(params.groups), 'group')} made, from training images. "
        f"Each model gets the same number of cases, and at most {params.cases:,}."
    )
    return [Table("Cases found", caption, ("Group", "Cases"), rows)] if rows else []


def _opening(
    evaluation: ModelEvaluation, rows: list[_GroupResult], original: dict[str, Where]
) -> list[Block]:
    if len(rows) < 2:
        return _before_any(evaluation, original)
    ahead = [row for row in rows if row.over_control.bounds()[0] > 0]
    text = (
        f"Of {counted(len(rows) - 1, 'kind')} of test case, {len(ahead) or 'none'} made the model "
        "clearly more accurate than more training on ordinary images did."
    )
    best = _best(ahead or rows[1:], "clean")
    advice = "Keep the original. If it must be harder to fool, harden it."
    step = comparing_step(evaluation) if ahead else hardening_step(evaluation, advice)
    return [Gist(text, best.images["clean"]), step]


def _summary(job: Job, evaluation: ModelEvaluation, row: _GroupResult) -> dict[str, Any]:
    by_attack = evaluation.transfer_runs(row.name)
    return {
        "group": row.title,
        "model": model_made(job, row.name),
        **scores_summary(row.scores),
        "accuracy_gain": row.gain.value,
        "accuracy_gain_interval": list(row.gain.bounds()),
        "gain_over_control": row.over_control.value,
        "gain_over_control_interval": list(row.over_control.bounds()),
        "calibration_rate": row.scores.transfer.value if row.scores.transfer else None,
        "calibration_rates": {name: accuracy_in(run).value for name, run in by_attack.items()},
        "diverged": history_of(job, row.name).diverged,
    }


def _best(rows: list[_GroupResult], part: str) -> _GroupResult:
    return max(rows, key=lambda row: rate.value if (rate := getattr(row.scores, part)) else 0)


def _headlines(rows: list[_GroupResult]) -> list[Block]:
    if len(rows) < 2:
        return []
    control, *groups = rows
    labels = {
        "fresh": "Best under a fresh attack",
        "clean": "Best clean accuracy",
        "transfer": "Best transfer, not robustness",
    }
    help = "The highest among the groups, so a little flattered. The control got clean images."
    blocks: list[Block] = []
    for part, label in labels.items():
        best = _best(groups, part)
        if (rate := getattr(best.scores, part)) and (plain := getattr(control.scores, part)):
            detail = f"{best.title} · {rate.counts()} · control {aligned_percent(plain.value)}"
            blocks.append(
                Headline(label, aligned_percent(rate.value), detail, help, best.images[part])
            )
    return [*blocks, *transfer_warning(_best(groups, "transfer").scores)]


def _table(
    rows: list[_GroupResult], evaluation: ModelEvaluation, original: dict[str, Where], size: int
) -> Table:
    def cells(
        title: str, scores: ModelScores, gain: str, images: dict[str, Where]
    ) -> tuple[Cell, ...]:
        parts = ("clean", "transfer", "fresh")
        clean, *others = (rate_cell(getattr(scores, part), images[part]) for part in parts)
        return Cell(title), clean, Cell(gain), *others

    caption = (
        f"Each model got {size:,} cases of one group. A group has helped only if it beats the "
        "control. Transfer, which the paper calls the calibration rate, is accuracy on the "
        "smallest changes that fooled the original, which almost any further training undoes. "
        f"The fresh attack has {evaluation.params.threat_model}."
    )
    header = ("Group", "Clean accuracy", "Accuracy gain", "Transfer", "Fresh attack")
    first = cells("Original", evaluation.scores(ORIGINAL), "–", original)
    others = (cells(row.title, row.scores, str(row.gain), row.images) for row in rows)
    return Table("The groups side by side", caption, header, (first, *others))


def _bars(rows: list[_GroupResult]) -> list[Bars]:
    charts = {
        "fresh": ("Robust accuracy (fresh attack)", "Each new model, attacked anew. Go by this."),
        "transfer": ("Transfer, not robustness", "Old attacks, replayed on each new model."),
    }
    return [
        Bars(
            title,
            caption,
            "Group",
            "Accuracy (%)",
            tuple(
                Group(row.title, row.images[part], "retrained" if place else "clean")
                for place, row in enumerate(rows)
            ),
            tuple(100 * rate.value for rate in rates),
            tuple(map(str, rates)),
            (0, 100),
        )
        for part, (title, caption) in charts.items()
        if all(rates := [getattr(row.scores, part) for row in rows])
    ]


def _notes(job: Job, lineup: GroupLineup, rows: list[_GroupResult]) -> list[Note]:
    notes = left_out_notes(job)
    if lineup.too_few:
        listed = ", ".join(f"{title} ({count:,})" for title, count in lineup.too_few.items())
        notes.append(Note(f"Left out, since too few cases were found: {listed}.", "warning"))
    for row in rows:
        if history_of(job, row.name).diverged:
            text = f"{row.title}: training diverged, so the last good weights were scored."
            notes.append(Note(f"{text} Try a lower learning rate.", "bad"))
        if model_made(job, row.name) == model_made(job):
            text = f"The model that this run hands on is that of “{row.title}”, which did best"
            notes.append(Note(f"{text} on the {steering_role(job)} images."))
    if len(rows) > 1:
        ahead = ", ".join(row.title for row in rows if row.over_control.bounds()[0] > 0)
        notes.append(Note(f"Clearly above the control in clean accuracy: {ahead or 'no group'}."))
    return notes
