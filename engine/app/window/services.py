"""Everything that the window can ask of the engine. Each task is given these services."""

from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from fissure.engine.app.export import kept_signing, model, plan, report, runs
from fissure.engine.app.window import editing, review
from fissure.engine.app.window.ask import AskService
from fissure.engine.app.window.browser import ProjectBrowser
from fissure.engine.app.window.damage_check import DamageCheck
from fissure.engine.app.window.dropped_files import sort_as_model, sort_dropped
from fissure.engine.app.window.inspector import InspectorService
from fissure.engine.app.window.pace import measure_pace
from fissure.engine.app.window.plans import PlanService
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.app.window.setup import SetupService
from fissure.engine.core import devices
from fissure.engine.core.progress import Work
from fissure.engine.data.readers.class_lists.reader import read_class_list
from fissure.engine.importers import consent
from fissure.engine.project import rescue
from fissure.engine.project.project import Project

P = ParamSpec("P")
T = TypeVar("T")


def _on_open_project(
    function: Callable[Concatenate[Project, P], T],
) -> Callable[Concatenate["Services", P], T]:
    """Makes a method that passes the open project as the function's first argument."""
    return lambda self, *args, **kwargs: function(self.session.project, *args, **kwargs)


class Services:
    sort_dropped = staticmethod(sort_dropped)
    sort_as_model = staticmethod(sort_as_model)
    grant_consent = staticmethod(consent.grant)
    read_class_list = staticmethod(read_class_list)
    verify = staticmethod(rescue.verify)
    damage_check = DamageCheck
    save_sound_part = staticmethod(rescue.save_sound_part)
    export_chart = staticmethod(runs.export_chart)
    export_run = _on_open_project(runs.export_run)
    export_rows = _on_open_project(runs.export_rows)
    export_model = _on_open_project(model.export_model)
    write_report = _on_open_project(report.write_report)
    last_signing = _on_open_project(kept_signing.completed)
    save_as_plan = _on_open_project(plan.save_as_plan)
    set_label = _on_open_project(editing.set_label)
    delete_runs = _on_open_project(editing.delete_runs)
    review_of = _on_open_project(review.review_of)
    review_photo = _on_open_project(review.review_photo)
    decide = _on_open_project(review.decide)
    export_labels = _on_open_project(review.export_labels)
    restore = _on_open_project(editing.restore)

    def __init__(self) -> None:
        devices.leave_a_core_free()
        self.session = ProjectSession()
        self.setup = SetupService(self.session)
        self.browser = ProjectBrowser(self.session, self.setup)
        self.plans = PlanService(self.session)
        self.inspection = InspectorService(self.session)
        self.asking = AskService(self.session)

    def measure_pace(self) -> Work[tuple[float, bool]]:
        return measure_pace(self.session)

    def open_project(self, path: Path) -> Work[None]:
        hindrance = yield from self.session.open(path)
        self.setup.forget()
        self.asking.forget()
        if hindrance:
            raise hindrance

    def close_project(self) -> Work[None]:
        yield from self.session.close()
        self.setup.forget()
        self.asking.forget()
