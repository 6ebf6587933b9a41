"""Which models were made from which, and which further models a run takes."""

from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec.structs import replace

from fissure.engine.app.setup.request import Request, latest_settings, set_up
from fissure.engine.core.progress import Work
from fissure.engine.importers.base import ModelFile
from fissure.engine.jobs.method import Method, Takes
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.info import ModelOptions
from fissure.engine.project.project import Project


def counterpart(project: Project, model: str | None) -> str | None:
    """The model's parent; else the latest model made from it; else the latest other one.

    The model that a run settled on goes before those that it only tried.
    """
    if model is None:
        return None
    if parent := project.model_info(model).parent:
        return latest_settings(project, parent)
    current = {id: latest_settings(project, id) for id in project.ids("models")}
    own = latest_settings(project, model)
    others = [id for id in dict.fromkeys(current.values()) if id != own]
    children = [id for id in others if current.get(str(project.model_info(id).parent)) == own]
    if len(children) > 1:
        made = (project.model_made_by(run.id) for run in project.runs() if not run.parent)
        results = {current.get(id) for id in made if id}
        children.sort(key=results.__contains__)
    return next(reversed(children or others), None)


def audited_version(project: Project, chosen: Inputs) -> str | None:
    """The model last audited on these images, unless the chosen one has had its turn."""
    runs = [run for run in project.runs() if run.inputs.data == chosen.data and run.inputs.model]
    judged = [
        (latest_settings(project, str(run.inputs.model)), run)
        for run in runs
        if run.method in ("audit", "compare-versions") and not run.parent
    ]
    if any(model == chosen.model for model, _ in judged):
        return None
    audited = [model for model, run in judged if run.complete]
    return audited[-1] if audited and project.data_info(str(chosen.data)).labelled else None


def with_counterpart(project: Project, method: Method, inputs: Inputs) -> Inputs:
    """Adds the usual second model, if the method needs one and none is named."""
    wanted = Takes.SECOND_MODEL in method.takes and not inputs.others
    other = counterpart(project, inputs.model) if wanted else None
    return replace(inputs, others=(other,)) if other else inputs


def with_others(
    project: Project,
    method: Method,
    inputs: Inputs,
    others: Sequence[tuple[Path | ModelFile | str, ModelOptions]],
    device: torch.device,
) -> Work[Inputs]:
    """Each further model is checked against the images, and added if it is new."""
    ids = []
    for model, options in others:
        found = yield from set_up(project, Request(model, options=options), inputs, device)
        ids.append(str(found.model))
    return with_counterpart(project, method, replace(inputs, others=tuple(dict.fromkeys(ids))))
