"""Two versions side by side: verdicts, classes, weak groups, conditions and images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fissure.engine.core.wording import aligned_percent, counted, quoted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import Params
from fissure.engine.methods.corruptions.kinds import NAMED
from fissure.engine.results.blocks import (
    SAVE_A_REPORT,
    Block,
    Cell,
    Finding,
    Gist,
    Headline,
    NextStep,
    Note,
    Result,
    Table,
    Where,
    matching,
    where,
)
from fissure.engine.results.paired_difference import PairedChange
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.answers import SUBJECTS
from fissure.engine.workflows.compare_versions import state
from fissure.engine.workflows.compare_versions.state import (
    Figure,
    ScenarioSummary,
    Version,
    Versions,
)

_MOST_CLASSES = 20
_MENDED = where(correct_before=False, correct=True)
_REGRESSED = where(correct_before=True, correct=False)
_UNCHANGED, _DAMAGED = where(set=state.UNCHANGED_NAME), where(set=state.DAMAGED_NAME)
_SIDES = ("Earlier version", "New version")
_OUTCOMES = {"pass": "passes", "fail": "fails", "inconclusive": "is inconclusive"}
_WEAKER_ATTACK = frozenset({"quick", "cut_short", "no_gradients", "masked_gradients"})
_UNMOVED = {"pass": "Still passes", "fail": "Still fails", "inconclusive": "Still inconclusive"}
_PAIRED = (
    "Both versions saw the same images, so the 95% interval of a change rests on those where they "
    "differ. If it includes 0, the difference may be chance."
)


@dataclass(frozen=True)
class _Pair:
    """Both versions on some of the unchanged images."""

    name: str
    images: Where
    before: Rate
    after: Rate
    change: PairedChange

    @classmethod
    def of(cls, name: str, unchanged: ImageSet, conditions: Where = ()) -> "_Pair":
        own = unchanged.take(matching(conditions, unchanged.table()))
        was, now = own["correct_before"], own["correct"]
        rates = Rate.of(was, own.groups), Rate.of(now, own.groups)
        return cls(name, _UNCHANGED + conditions, *rates, PairedChange.of(was, now, own.groups))

    def summary(self) -> dict[str, Any]:
        return {
            "images": self.change.total,
            **self.before.summary("accuracy_before"),
            **self.after.summary("accuracy"),
            "change": self.change.value,
            "change_interval": list(self.change.bounds()),
            "mended": self.change.gained,
            "regressed": self.change.lost,
        }

    def cells(self) -> tuple[Cell, ...]:
        return (
            Cell(self.name, self.images),
            self.before.cell(self.images + where(correct_before=False)),
            self.after.cell(self.images + where(correct=False)),
            Cell(str(self.change), self.images),
            Cell(f"{self.change.gained:,}", self.images + _MENDED),
            Cell(f"{self.change.lost:,}", self.images + _REGRESSED),
        )


def describe(job: Job, _: Params) -> Result:
    versions = job.kept_as(state.VERSIONS, Versions)
    if versions is None:
        return Result()
    later = job.on_model(versions.new.model)
    unchanged, damaged = later.stage(state.UNCHANGED), later.stage(state.DAMAGED)
    assert unchanged is not None, "it is stored together with the versions"
    whole, names = _Pair.of("All", unchanged), later.info.class_names
    labels = np.unique(unchanged.labels).tolist()
    classes = [_Pair.of(names[label], unchanged, where(label=label)) for label in labels]
    groups = [_Pair.of(one.name, unchanged, where(**{one.column: True})) for one in versions.groups]
    summary = whole.summary() | {
        "earlier": _version_summary(versions.earlier),
        "new": _version_summary(versions.new),
        "by_class": [{"class": one.name, **one.summary()} for one in classes],
        "slices": [
            {"name": pair.name, "found_in": list(group.found_in), **pair.summary()}
            for pair, group in zip(groups, versions.groups, strict=True)
        ],
    }
    blocks: list[Block] = [
        _gist(versions, whole),
        _next_step(job, versions, whole.change),
        *_scenario_headlines(versions, whole),
        *_findings(whole.change, damaged),
        _answers_table(versions),
        _classes_table(classes),
        *_groups_table(groups),
        *_conditions_table(versions),
        _which_is_which(job, versions),
    ]
    sets = ((state.UNCHANGED, unchanged), (state.DAMAGED, damaged))
    return Result(summary, tuple(blocks), tuple(job.shown(key, one) for key, one in sets if one))


def _version_summary(version: Version) -> dict[str, Any]:
    scenarios = {key: one.verdict for key, one in version.scenarios.items()}
    about = {"model": version.model, "audit": version.audit, "verdict": version.verdict}
    return about | {"scenarios": scenarios}


def _gist(versions: Versions, whole: _Pair) -> Gist:
    was, now = versions.earlier.verdict, versions.new.verdict
    audit = f"the audit {_OUTCOMES[now]} for both"
    if was != now:
        audit = f"its audit {_OUTCOMES[now]}, where the earlier one's {_OUTCOMES[was]}"
    low, high = whole.change.bounds()
    how = "right more often" if low > 0 else "right less often"
    if low <= 0 <= high:  # which too few images also give, so it does not show them to be alike
        how = "not shown to be right more or less often"
    after, before = (aligned_percent(rate.value) for rate in (whole.after, whole.before))
    return Gist(
        f"The new version is {how} than the earlier one ({after} against {before} of "
        f"{counted(whole.change.total, 'image')}), and {audit}.",
        _UNCHANGED,
    )


def _which_is_which(job: Job, versions: Versions) -> Note:
    earlier, new = (quoted(job.model_info(v.model).name) for v in (versions.earlier, versions.new))
    if earlier == new:
        earlier += f" (model {versions.earlier.model})"
        new += f" (model {versions.new.model})"
    audits = f"Their audits are runs {versions.earlier.audit} and {versions.new.audit}."
    text = f"The earlier version is {earlier}, and the new one is {new}. {audits}"
    return Note(text, prominent=True)


def _next_step(job: Job, versions: Versions, change: PairedChange) -> NextStep:
    if versions.new.verdict == "pass":
        return SAVE_A_REPORT
    conditions = versions.new.scenarios.get("conditions")
    if job.inputs.model == versions.new.model and conditions and conditions.verdict == "fail":
        return NextStep(
            "Harden the new version against poor images.",
            "It breaks under at least one of the conditions that were tried.",
            method="harden",
            settings={"require": ["ordinary", "conditions"]},
            button="Harden…",
        )
    if not (change.gained or change.lost):
        return SAVE_A_REPORT
    return NextStep(
        "Check the labels of the images on which the versions differ.",
        "A wrong label makes a mended image look regressed, and the reverse.",
        method="data-check",
        button="Check the images…",
    )


def _worst_figure(key: str, scenario: ScenarioSummary | None) -> str:
    if scenario is None or not scenario.whole:
        return "not known"
    value = min(figure.measured for figure in scenario.whole)
    # A version that is slower, or that hides its gradients, must not seem the more robust for it.
    loose = key == "attacker" and value and _WEAKER_ATTACK.intersection(scenario.doubts)
    return f"{'at most ' if loose else ''}{aligned_percent(value)}"


def _scenario_headlines(versions: Versions, whole: _Pair) -> Iterator[Headline]:
    for answer in versions.new.answers.scenarios:
        both = [one.scenarios.get(answer.key) for one in (versions.earlier, versions.new)]
        was, now = (one.verdict if one else "not known" for one in both)
        outcomes = f"{was.capitalize()} → {now.capitalize()}"
        figures = [_worst_figure(answer.key, one) for one in both]
        if answer.key == "ordinary":  # under a time budget, one audit may have scored more images
            figures = [aligned_percent(rate.value) for rate in (whole.before, whole.after)]
        detail = f"Right{' at worst' * (answer.key == 'conditions')}: {' → '.join(figures)}"
        images = {"ordinary": _UNCHANGED, "conditions": _DAMAGED}.get(answer.key)
        yield Headline(
            SUBJECTS[answer.key].capitalize(),
            _UNMOVED.get(now, outcomes) if was == now else outcomes,
            detail if answer.required else f"{detail} · not required",
            f"{answer.question} The earlier version, and then the new one.",
            images,
        )


def _findings(change: PairedChange, damaged: ImageSet | None) -> Iterator[Finding]:
    if change.lost:
        text = (
            f"Regressed: {counted(change.lost, 'image')} that only the earlier version gets right."
        )
        yield Finding(text, _UNCHANGED + _REGRESSED)
    if change.gained:
        text = f"Mended: {counted(change.gained, 'image')} that only the new version gets right."
        yield Finding(text, _UNCHANGED + _MENDED)
    for word, who, conditions in (("Regressed", "earlier", _REGRESSED), ("Mended", "new", _MENDED)):
        if damaged and matching(conditions, damaged.table()).any():
            text = f"{word} in poor conditions: examples that only the {who} version gets right."
            yield Finding(text, _DAMAGED + conditions, order="source")


def _answers_table(versions: Versions) -> Table:
    pairs = zip(versions.earlier.answers.scenarios, versions.new.answers.scenarios, strict=True)
    return Table(
        "The audit's three questions",
        "Both versions were judged by the same criteria.",
        ("Question", *_SIDES),
        tuple((Cell(now.question), Cell(was.answer), Cell(now.answer)) for was, now in pairs),
    )


def _classes_table(classes: list[_Pair]) -> Table:
    title = "Class by class"
    if len(classes) > _MOST_CLASSES:
        classes = sorted(classes, key=lambda one: -abs(one.change.value))[:_MOST_CLASSES]
        title += f" (the {_MOST_CLASSES} largest changes)"
    header = ("Class", *_SIDES, "Change", "Mended", "Regressed")
    return Table(title, _PAIRED, header, tuple(one.cells() for one in classes))


def _groups_table(groups: list[_Pair]) -> Iterator[Table]:
    if groups:
        yield Table(
            "Weak groups",
            "Those that either audit found. A group was picked for being bad in one version, so "
            "a small part of its change is chance.",
            ("Group", *_SIDES, "Change", "Mended", "Regressed"),
            tuple(pair.cells() for pair in groups),
        )


def _conditions_table(versions: Versions) -> Iterator[Table]:
    before, after = (
        {str(one.condition): one for one in found.whole} if found else {}
        for found in (v.scenarios.get("conditions") for v in (versions.earlier, versions.new))
    )
    if kinds := [kind for kind in after if kind in before]:
        yield Table(
            "Poor conditions",
            "Accuracy under each, worst first, with the audits' bounds. An audit stops trying a "
            "condition once the outcome is sure, so the counts differ.",
            ("Condition", *_SIDES, "Change"),
            tuple(
                (
                    Cell(NAMED[kind].title, _DAMAGED + where(corruption=kind)),
                    Cell(_figure_text(before[kind])),
                    Cell(_figure_text(after[kind])),
                    Cell(_direction(before[kind], after[kind])),
                )
                for kind in sorted(kinds, key=lambda kind: after[kind].measured)
            ),
        )


def _figure_text(figure: Figure) -> str:
    low, high = figure.bounds
    return f"{figure.measured:.1%} of {figure.images:,} ({100 * low:.1f}–{high:.1%})"


def _direction(before: Figure, after: Figure) -> str:
    if after.bounds[0] > before.bounds[1]:
        return "Better"
    return "Worse" if after.bounds[1] < before.bounds[0] else "Not clear"
