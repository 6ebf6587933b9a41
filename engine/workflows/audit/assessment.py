"""Sets what became of each image against the criteria of a scenario."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fissure.engine.core.wording import aligned_percent, percent
from fissure.engine.jobs.context import Job
from fissure.engine.methods.corruptions.kinds import Corruption
from fissure.engine.methods.corruptions.outcomes import wrong_in
from fissure.engine.results.blocks import Cell, Table, Where, where
from fissure.engine.workflows.audit.outcomes import Outcomes
from fissure.engine.workflows.audit.params import SCENARIOS, AuditParams, class_minima
from fissure.engine.workflows.audit.sequential import TAIL
from fissure.engine.workflows.audit.verdict import Criterion

CLEAN_NAME, ROBUST_NAME = "Accuracy on unchanged images", "Accuracy under attack"
UNCHANGED, SMALLEST, ATTACKED = "Unchanged", "Smallest change", "Attacked"
RARE, RARE_UNCHANGED = "Rare classes, attacked", "Rare classes, unchanged"

_STATES = {"met": "Met", "missed": "Not met", "open": "Not settled"}


@dataclass(frozen=True)
class Metric:
    """One figure that a scenario is judged on, overall and for each class."""

    overall: Criterion
    outcomes: Outcomes
    minima: str | None  # by class, as the user wrote them
    top_up: Where | None = None  # the further images of rare classes

    def on(self, outcomes: Outcomes) -> "Metric":
        """The same requirement, measured on other outcomes."""
        overall = replace(
            self.overall,
            measured=outcomes.rate,
            upper_bound_only=not outcomes.complete,
            given_bounds=None,
        )
        return replace(self, overall=overall, outcomes=outcomes)


def clean_metric(params: AuditParams, outcomes: Outcomes) -> Metric:
    assert params.min_clean_accuracy is not None
    required, images = params.min_clean_accuracy, where(set=UNCHANGED)
    overall = Criterion("clean_accuracy", CLEAN_NAME, outcomes.rate, required, images)
    return Metric(overall, outcomes, params.min_class_clean_accuracy, where(set=RARE_UNCHANGED))


def robust_metric(
    params: AuditParams, outcomes: Outcomes, *, sequential: bool, single_pass: bool = False
) -> Metric:
    """A random model is asked once in use, and then errs more often than its average answer."""
    assert params.min_robust_accuracy is not None
    overall = Criterion(
        "mean_robust_accuracy" if single_pass else "robust_accuracy",
        f"{ROBUST_NAME} in a single pass" if single_pass else ROBUST_NAME,
        outcomes.rate,
        params.min_robust_accuracy,
        where(set=ATTACKED),
        upper_bound_only=not outcomes.complete,
        sequential=sequential,
    )
    return Metric(overall, outcomes, params.min_class_robust_accuracy, where(set=RARE))


def degraded_metric(
    params: AuditParams,
    kind: Corruption,
    outcomes: Outcomes,
    kinds: int,
    bounds: tuple[float, float] | None = None,
) -> Metric:
    """One of so many `kinds`. Their own method gives `bounds` that allow for its way of looking."""
    assert params.min_degraded_accuracy is not None
    overall = Criterion(
        "degraded_accuracy",
        f"Accuracy under {kind.noun}",
        outcomes.rate,
        params.min_degraded_accuracy,
        wrong_in((kind.name, params.severity)),
        condition=kind.name,
        upper_bound_only=not outcomes.complete,
        comparisons=kinds,
        given_bounds=bounds,
    )
    return Metric(overall, outcomes, params.min_class_degraded_accuracy)


def criteria_of(job: Job, metrics: Sequence[Metric]) -> list[Criterion]:
    """The criteria that the user set, and one for each class that is clearly failing.

    Where the user set none for a class, it must not be clearly below what the whole must reach.
    """
    stated, default = [], []
    for metric in metrics:
        present = np.unique(job.included().labels).tolist() if metric.minima else []
        minima = class_minima(metric.minima, job.info, present)
        stated += [_for_class(job, metric, number, least) for number, least in minima.items()]
        sampled, required = np.unique(metric.outcomes.labels).tolist(), metric.overall.required
        if metric.overall.state != "missed" and len(sampled) > 1:
            default += [_for_class(job, metric, n, required) for n in sampled if n not in minima]
    # Among many classes, one will look bad by chance: Bonferroni's correction allows for that,
    # and for the other scenarios' looks at the same classes.
    comparisons = len(SCENARIOS) * (len(stated) + len(default))
    stated, default = (
        [replace(one, comparisons=comparisons) for one in part] for part in (stated, default)
    )
    suspect = (criterion for criterion in default if criterion.measured.value < criterion.required)
    failing = [criterion for criterion in suspect if criterion.state == "missed"]
    return [*(metric.overall for metric in metrics), *stated, *failing]


def weak_class(job: Job, metrics: Sequence[Metric]) -> Criterion | None:
    """The worst class, if a criterion would be missed were all classes equally common.

    A class with very few images is never clearly failing, and must not hide behind a large one.
    """
    for classes in _classes_behind(job, metrics):
        if np.mean([one.measured.value for one in classes]) < classes[0].required:
            return min(classes, key=lambda one: one.measured.bounds()[1])
    return None


def suspect_class(job: Job, metrics: Sequence[Metric]) -> Criterion | None:
    """The worst class that would be missed, had it been the only one that was looked at."""
    every = (one for classes in _classes_behind(job, metrics) for one in classes)
    low = (one for one in every if one.measured.value < one.required)
    missed = (one for one in low if one.measured.bounds(TAIL)[1] < one.required)
    return min(missed, key=lambda one: one.measured.bounds(TAIL)[1], default=None)


def _classes_behind(job: Job, metrics: Sequence[Metric]) -> Iterator[list[Criterion]]:
    """For each overall criterion that is met, the classes that have none of their own."""
    for metric in metrics:
        if metric.overall.state != "met":
            continue
        sampled, required = np.unique(metric.outcomes.labels).tolist(), metric.overall.required
        minima = class_minima(metric.minima, job.info, sampled)
        if classes := [_for_class(job, metric, n, required) for n in sampled if n not in minima]:
            yield classes


def _for_class(job: Job, metric: Metric, number: int, required: float) -> Criterion:
    outcomes, class_name = metric.outcomes, job.info.class_names[number]
    members = outcomes.labels == number
    mostly_added = members[outcomes.sample :].sum() > members[: outcomes.sample].sum()
    images = (metric.top_up if mostly_added else None) or metric.overall.images or ()
    return replace(
        metric.overall,
        name=f"{metric.overall.name} for “{class_name}”",
        measured=outcomes.rate_among(members),
        required=required,
        images=(*images, *where(label=number)),
        class_name=class_name,
        given_bounds=None,
    )


def criteria_table(criteria: list[Criterion]) -> Table:
    rows = []
    for criterion in criteria:
        rate, (low, high) = criterion.measured, criterion.bounds
        texts = (
            criterion.name,
            percent(criterion.required),
            f"{aligned_percent(rate.value)}\n{rate.counts()}" if rate.total else "No images",
            "Not known" if criterion.upper_bound_only else f"{100 * low:.1f}%",
            f"{100 * high:.1f}%",
            _STATES[criterion.state],
        )
        rows.append(tuple(Cell(text, criterion.images) for text in texts))
    return Table(
        "Criteria",
        "These were set before the audit began. A sample can mislead, so a criterion is met only "
        "if the “at least” figure reaches it, and not met only if the “at most” figure falls "
        f"short. Each of those holds with {percent(1 - TAIL)} confidence, even where the work "
        "stopped early. A class without a criterion of its own is listed if it is clearly below "
        "what the whole must reach.",
        ("Criterion", "Required", "Measured", "At least", "At most", "Outcome"),
        tuple(rows),
    )
