"""The detector that is asked about an image: a finished run's, or else a quick one."""

from dataclasses import dataclass, replace

from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps, Work
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.run_info import RunInfo
from fissure.engine.methods.ask.state import Screening
from fissure.engine.methods.detection.base import Detector, fitted_detector, is_detector
from fissure.engine.methods.detection.calibration import benign_scores, threshold_for
from fissure.engine.methods.detection.feature_squeezing import SqueezingParams, without_threshold
from fissure.engine.models.parts import affordable_count

_CALIBRATION = (40, 40, 500)  # images: on ResNet-18, at least, and at most
_FEWEST = 9  # with fewer, more than one harmless image in ten would be flagged


@dataclass(frozen=True)
class Screen:
    """A fitted detector, and what is known of its false alarms."""

    job: Job
    detector: Detector
    title: str
    run: str | None
    false_alarms: float | None
    interval: tuple[float, float] | None
    benign: int

    def examine(self, image: Tensor) -> Steps[Screening]:
        found = yield from self.detector.examine(image, self.job.draws(range(1)))
        known = (self.title, self.run, self.false_alarms, self.interval, self.benign)
        return Screening(bool(found["flagged"][0]), *known)


def detector_run(job: Job) -> RunInfo | None:
    """The latest finished run of a detector for this model and these images."""
    fitting = [
        run
        for run in job.workspace.runs()
        if run.complete and not run.parent and is_detector(run.method)
        if (run.inputs.model, run.inputs.data) == (job.inputs.model, job.inputs.data)
    ]
    return fitting[-1] if fitting else None


def screen_of(job: Job, run: RunInfo) -> Work[Screen]:
    # As that run, so that it finds all that it has fitted; on a scratch, so that it stays as it is.
    own = Job(job.workspace.scratch(), run, job.device)
    detector, _ = yield from fitted_detector(own, run.method, run.params)
    summary = job.workspace.result(run.id).summary
    interval = summary.get("false_alarm_rate_interval")
    return Screen(
        own,
        detector,
        method_named(run.method).title,
        run.id,
        summary.get("false_alarm_rate"),
        (interval[0], interval[1]) if interval else None,
        summary.get("benign", 0),
    )


def quick_screen(job: Job) -> Work[Screen]:
    """Feature squeezing without its slow squeezer, with a threshold from calibration images."""
    params = SqueezingParams(squeezers=("bit-depth", "median")).settled(job.info)
    detector = without_threshold(job.quick_model, params)
    most = affordable_count(job.model, *_CALIBRATION)
    scores = yield from benign_scores(job, detector, ["quick squeezing", most], most=most)
    if len(scores) < _FEWEST:
        raise UserError(
            f"A detector learns what is normal from calibration images that the model gets right, "
            f"and there are only {len(scores)}.",
            "Add more images.",
        )
    threshold = threshold_for(scores, params.false_alarms)
    # A fresh benign image is as likely to take any one rank among the scores as another.
    false_alarms = (1 + int((scores > threshold).sum())) / (1 + len(scores))
    detector = replace(detector, threshold=threshold)
    return Screen(job, detector, "Feature squeezing", None, false_alarms, None, len(scores))
