"""What each method's Auto settings come to for the chosen model, for the forms to show."""

import dataclasses
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from fissure.engine import catalogue
from fissure.engine.core.errors import UserError
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.classifier import Classifier
from fissure.engine.project.project import Project

Settings = dict[str, dict[str, Any]]  # by method

_known: WeakKeyDictionary[Project, tuple[object, Settings]] = WeakKeyDictionary()


def automatic_settings(project: Project, chosen: Inputs) -> Settings:
    subject = chosen.model, chosen.data
    if project not in _known or _known[project][0] != subject:
        _known[project] = subject, _worked_out(project, chosen)
    return _known[project][1]


def _worked_out(project: Project, chosen: Inputs) -> Settings:
    info = project.model_on(chosen.model, chosen.data) if chosen.model else None
    model, found = _model_to_size(project, chosen.model), {}
    for method in catalogue.registered():
        with suppress(UserError):
            params = method.params()
            if model and method.sized:
                params = method.sized(params, model)
            found[method.name] = dataclasses.asdict(params.settled(info) if info else params)
    return found


def _model_to_size(project: Project, model: str | None) -> Classifier | None:
    """Only a graph of layers: another kind may be a program, which must not start unasked."""
    if model and "layers" in project.model_info(model).capabilities:
        with suppress(UserError):  # a run will say what is wrong with it
            return project.load_model(model)
    return None
