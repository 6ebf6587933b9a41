"""A detector's run as the model that it guards, in one ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fissure.engine.app.export.identity import file_labels
from fissure.engine.app.export.model import check_exportable
from fissure.engine.core.errors import UserError
from fissure.engine.core.files import replacing
from fissure.engine.core.progress import Work, within
from fissure.engine.core.wording import percent
from fissure.engine.importers.seal import CHECKSUM, sealed
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.params import build
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.models.network import Network
from fissure.engine.models.randomness import has_random_layers
from fissure.engine.models.runtime_backed import RuntimeBacked
from fissure.engine.project.project import Project

_CHECKED = 8  # flagged images, and as many others, on which the file must agree with the detector


def export_guarded(project: Project, run: str, target: Path) -> Work[list[str]]:
    """Returns what the file holds, and how the detector did in the run."""
    from fissure.engine.exporters.guarded import guarded_to_onnx  # ONNX takes a second to load

    info = project.run_info(run)
    method = method_named(info.method)
    assert method.guard and info.inputs.model
    if not info.complete:
        raise UserError(f"Run {run} has not finished testing its detector.", "Resume it first.")
    job = Job(project.scratch(), info, torch.device("cpu"))
    if isinstance(job.model.network, RuntimeBacked):
        raise UserError(
            f"{job.info.name} runs in its own runtime, which cannot be joined to a detector.",
            "Run the detector on the model from before it was quantised, and export that.",
        )
    check_exportable(job.model, ".onnx")
    network, repair = job.model.network, job.info.repair
    if (repair and repair.random) or (
        isinstance(network, Network) and has_random_layers(network.wiring)
    ):
        raise UserError(
            f"{job.info.name} answers at random, so no file could give the same flags.",
            "Export the model alone: give project:ID in place of the run.",
        )
    guard = yield from within(method.guard(job, build(method.params, info.params)), 0, 0.1)
    figures = _figures(project.result(run).summary, guard.cost)
    facts = {"detector": method.name, "threshold": repr(guard.threshold), "measured": figures}
    facts |= file_labels(project, info.inputs.model)
    writing = guarded_to_onnx(job.model, guard, _sample(project, run), facts)
    content = yield from within(writing, 0.1, 1, "Exporting")
    with replacing(target) as file:
        file.write(sealed(content, facts[CHECKSUM]))
    return [f"It is the model with its detector, and gives logits, score and flagged. {figures}"]


def _figures(summary: dict[str, Any], cost: float) -> str:
    def rate(figures: dict[str, Any], key: str) -> str:
        low, high = figures[f"{key}_interval"]
        return f"{percent(figures[key])} (95% interval {percent(low)} to {percent(high)})"

    alarms = "Its false positive rate was not measured."
    if summary.get("false_alarm_rate") is not None:
        alarms = (
            f"Of {summary['benign']:,} benign images it flags {rate(summary, 'false_alarm_rate')}."
        )
    knowing = "No attacker who knows it was tried: expect one to get through."
    if (summary.get("knowing") or {}).get("evasion_rate") is not None:
        knowing = (
            f"An attacker who knows it got through on {rate(summary['knowing'], 'evasion_rate')}."
        )
    return (
        f"{alarms} {knowing} It takes {cost:,.2f} times the operations of the model's own layers."
    )


def _sample(project: Project, run: str) -> Tensor:
    """Some of the images that the run has examined, with both verdicts if it gave both."""
    sets = [project.stage_images(SetRef(shown.key)) for shown in project.result(run).sets]
    parts = []
    for flagged in (True, False):
        found = (one.take(one["flagged"] == flagged).head(_CHECKED) for one in sets)
        most = max(found, key=len)
        parts += [most.images()] if len(most) else []
    return torch.from_numpy(np.concatenate(parts))
