"""The audit's images and criteria, with the model read in one other way.

The trial runs in a scratch view of the project, and only its counts are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import nn

from fissure.engine.core.progress import Phases, Progress, Work, within
from fissure.engine.data.imageset import ImageSet
from fissure.engine.importers.preprocessing.readings import Reading, fits_clearly_worse
from fissure.engine.jobs.children import run_unlinked
from fissure.engine.jobs.context import Batch
from fissure.engine.methods.attacks.base import STAGE
from fissure.engine.methods.attacks.eot import is_random
from fissure.engine.methods.attacks.report import survivors
from fissure.engine.methods.attacks.transfer import survive_transfer
from fissure.engine.methods.corruptions.scoring import Scorer, with_keys
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import Topic
from fissure.engine.results.stats import Rate
from fissure.engine.workflows.audit.assessment import Metric, criteria_of, weak_class
from fissure.engine.workflows.audit.costs import LISTING_IMAGES
from fissure.engine.workflows.audit.evidence import AuditEvidence
from fissure.engine.workflows.audit.outcomes import Outcomes, right_in_one_pass
from fissure.engine.workflows.audit.params import AuditParams
from fissure.engine.workflows.audit.schedule import attack_settings
from fissure.engine.workflows.audit.sequential import images_to_fail

_GROWTH = 4
_FEWEST_SCORED = 8  # between two looks

RivalVerdict = Literal["same", "differs", "fits worse", "fits better", "not tried"]


class Rival(Struct, frozen=True):
    """Each figure is there only if it had to be measured."""

    topic: Topic
    name: str
    detail: str
    clean: Rate | None
    robust: Rate | None
    verdict: RivalVerdict
    degraded: Rate | None = None


class RivalTrial:
    """`metrics` are one scenario's, as measured under the reading in use."""

    def __init__(
        self,
        evidence: AuditEvidence,
        params: AuditParams,
        metrics: Sequence[Metric],
        reading: Reading,
    ) -> None:
        own = evidence.job
        self._evidence, self._params, self._reading = evidence, params, reading
        self._metrics = sorted(metrics, key=lambda metric: metric.overall.measured.value)
        self._job = own.on_scratch_model(reading.of(own.info))
        self._images = self._job.imported(None)
        # Only the preprocessing differs, so the network need not be copied and optimised again.
        self._model = Classifier(nn.Identity(), self._job.info).to(own.device)
        self._model.network = own.quick_model.network
        self._model.values_per_image = own.quick_model.values_per_image
        self._figures: dict[str, Rate] = {}

    def listed(self) -> Work[Rival]:
        right = yield from self._score_clean(self._evidence.images.source[:LISTING_IMAGES])
        return self._rival("fits worse" if self._fits_worse(right) else "not tried")

    def fits_no_better(self) -> Work[Rival]:
        own = self._evidence.images["correct"]

        def could_be_better(right: np.ndarray) -> bool:
            return fits_clearly_worse(own, _filled(right, len(own), True))

        rows = self._evidence.images.source
        right = yield from self._score_clean(rows, lambda right: not could_be_better(right))
        return self._rival("fits better" if could_be_better(right) else "not tried")

    def passes_scored(self) -> Work[Rival]:
        """Scoring ends once the criteria are met even if every image that is left were wrong."""
        phases = Phases.equal(len(self._metrics))
        for place, metric in enumerate(self._metrics):
            if not (yield from phases.run(place, self._passes_on(metric))):
                return self._rival("differs")
        return self._rival("same")

    def _passes_on(self, metric: Metric) -> Work[bool]:
        def is_sure(right: np.ndarray) -> bool:
            at_worst = _filled(right, len(metric.outcomes.source), False)
            return self._passes([metric.on(self._outcomes(metric.outcomes, at_worst))])

        return is_sure((yield from self._score(metric, metric.outcomes.source, is_sure)))

    def passes_attacked(self, rows: Outcomes) -> Work[Rival]:
        images = yield from self._attack(rows.source)
        self._figures["robust"] = Rate.of(survivors(images)[: rows.sample])
        measures = {"robust_accuracy": survivors, "mean_robust_accuracy": right_in_one_pass}
        metrics = [
            metric.on(self._outcomes(rows, measures[metric.overall.key](images)))
            for metric in self._metrics
        ]
        return self._rival("same" if self._passes(metrics) else "differs")

    def fails_scored(self, rows: Outcomes) -> Work[Rival]:
        """The figures that were missed are tried again, the worst first."""
        missed = [m for m in self._metrics if self._misses(m, own=True)]
        phases = Phases.equal(len(missed) + 1)
        for place, metric in enumerate(missed):
            if (yield from phases.run(place, self._fails_on(metric, rows))):
                return self._rival("same")
        worse = yield from phases.run(len(missed), self._is_ruled_out())
        return self._rival("fits worse" if worse else "differs")

    def _fails_on(self, metric: Metric, rows: Outcomes) -> Work[bool]:
        def is_sure(right: np.ndarray) -> bool:
            return self._misses(metric.on(self._outcomes(rows, right)))

        return is_sure((yield from self._score(metric, rows.source, is_sure)))

    def fails_attacked(self, rows: Outcomes) -> Work[Rival]:
        """The cheapest evidence is sought first: a counterexample stands however it was found."""
        metric = self._metrics[0]

        def is_sure(right: np.ndarray) -> bool:
            self._figures["robust"] = Rate.of(right[: rows.sample])
            return self._misses(metric.on(self._outcomes(rows, right)))

        first = images_to_fail(0, metric.overall.required, rows.sample) or rows.sample
        phases = Phases({"brief": 2, "score": 2, "attack": 6})
        if (yield from phases.run("brief", self._attack_briefly(first, is_sure))):
            return self._rival("same")
        self._figures.clear()
        if (yield from phases.run("score", self._is_ruled_out())):
            return self._rival("fits worse")
        single_pass = metric.overall.key == "mean_robust_accuracy"
        ends = [0, first]
        while ends[-1] < len(rows.source):
            ends.append(min(_GROWTH * ends[-1], len(rows.source)))
        right = np.empty(0)
        for start, end in pairwise(ends):
            shares = start / ends[-1], end / ends[-1]
            attacking = within(self._attack(rows.source[start:end]), *shares)
            images = yield from phases.run("attack", attacking)
            right = np.append(right, (right_in_one_pass if single_pass else survivors)(images))
            if is_sure(right):
                return self._rival("same")
        return self._rival("differs")

    def _attack_briefly(self, first: int, is_sure: Callable[[np.ndarray], bool]) -> Work[bool]:
        """Starts from the changes that fooled the model as it was read, which often still do."""
        job, attacked = self._evidence.job, self._evidence.attacked
        if attacked is None or "gradients" not in job.info.capabilities:
            return False
        right, count = np.empty(0, bool), min(len(attacked.images), _GROWTH * first)
        threat_model, step = self._params.threat_model, self._model.nominal_batch
        ends = sorted({0, *range(min(first, count), count, step), count})
        for part in (slice(*pair) for pair in pairwise(ends)):
            before, after = (
                job.tensors(one.take(part))[0] for one in (self._evidence.images, attacked.images)
            )
            if is_random(job.quick_model, before):  # one pass would prove nothing
                return False
            clean, labels = job.tensors(self._images.take(attacked.images.source[part]))
            trying = survive_transfer(self._model, clean, labels, after - before, threat_model)
            stood = yield from within(trying, part.start / count, part.stop / count)
            if is_sure(right := np.append(right, stood.cpu().numpy())):
                return True
        return False

    def _is_ruled_out(self) -> Work[bool]:
        own = self._evidence.images

        def is_sure(right: np.ndarray) -> bool:
            return self._fits_worse(_filled(right, len(own), True))

        return is_sure((yield from self._score_clean(own.source, is_sure)))

    def _fits_worse(self, right: np.ndarray) -> bool:
        own = self._evidence.images["correct"][: len(right)]
        return fits_clearly_worse(right, own, labelled=self._job.data.labelled)

    def _outcomes(self, rows: Outcomes, right: np.ndarray) -> Outcomes:
        """`right` is for a first part of the `rows`, whose labels this reading may order anew."""
        found = Outcomes.of(self._images.take(rows.source), right, rows.sample)
        return replace(found, stopped_early=len(right) < len(rows.source))

    def _passes(self, metrics: Sequence[Metric]) -> bool:
        if any(metric.overall.state != "met" for metric in metrics):
            return False
        met = all(criterion.state == "met" for criterion in criteria_of(self._job, metrics))
        return met and not weak_class(self._job, metrics)

    def _misses(self, metric: Metric, *, own: bool = False) -> bool:
        if not own:
            metric = replace(metric, overall=replace(metric.overall, sequential=True))
        job = self._evidence.job if own else self._job
        return any(criterion.state == "missed" for criterion in criteria_of(job, [metric]))

    def _score_clean(
        self, rows: np.ndarray, enough: Callable[[np.ndarray], bool] = lambda _: False
    ) -> Work[np.ndarray]:
        return self._score(None, rows, enough)

    def _score(
        self, metric: Metric | None, rows: np.ndarray, enough: Callable[[np.ndarray], bool]
    ) -> Work[np.ndarray]:
        """Whether it is right on each of the first rows, under any damage of the metric's."""
        job, kind = self._job, metric and metric.overall.condition
        scorer = Scorer(self._model, job.run.seed, job.info.on_grey)
        right, step = np.empty(0, bool), max(self._model.nominal_batch, _FEWEST_SCORED)
        while len(right) < len(rows) and not (len(right) and enough(right)):
            yield Progress(len(right) / len(rows))
            part = with_keys(self._images.take(rows[len(right) : len(right) + step]))
            batch = Batch(*job.tensors(part), job.draws(range(len(part))), part.columns)
            if kind:
                scoring = scorer.answers([(kind, self._params.severity)], batch, clean=False)
                found = torch.as_tensor((yield from within(scoring, 0, 0))["cells"])[:, 0]
            else:
                found = self._model.logits(batch.images).argmax(1) == batch.labels
            right = np.append(right, found.cpu().numpy())
        sample = metric.outcomes.sample if metric and not kind else None
        self._figures["degraded" if kind else "clean"] = Rate.of(right[:sample])
        return right

    def _attack(self, rows: np.ndarray) -> Work[ImageSet]:
        job, settings = self._job, attack_settings(self._params)
        inputs = msgspec.structs.replace(job.inputs, rows=tuple(rows.tolist()), limit=len(rows))
        images = (yield from run_unlinked(job, "worst-case", settings, inputs)).stage(STAGE)
        assert images is not None
        return images

    def _rival(self, verdict: RivalVerdict) -> Rival:
        reading, figure = self._reading, self._figures.get
        return Rival(
            topic=reading.topic,
            name=reading.name,
            detail=reading.detail,
            clean=figure("clean"),
            robust=figure("robust"),
            degraded=figure("degraded"),
            verdict=verdict,
        )


def _filled(right: np.ndarray, count: int, rest: bool) -> np.ndarray:
    return np.append(right, np.full(count - len(right), rest))
