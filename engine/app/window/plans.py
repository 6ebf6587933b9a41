"""Papers and plans, for the window."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from fissure.engine.app.export.report import write_report
from fissure.engine.app.setup.plan_inputs import set_up_for
from fissure.engine.app.setup.request import Request, choose_inputs, chosen_inputs
from fissure.engine.app.window.editing import set_label
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.catalogue import method_named
from fissure.engine.core.files import unused_path
from fissure.engine.core.progress import Work
from fissure.engine.data.readers.downloads import STANDARD_SETS
from fissure.engine.jobs import runner
from fissure.engine.jobs.params import build
from fissure.engine.jobs.run_info import Label, run_key
from fissure.engine.workflows.papers.paper import paper_named
from fissure.engine.workflows.papers.reproduce import preset_path
from fissure.engine.workflows.plans.choices import Choices, most_alike
from fissure.engine.workflows.plans.format import Plan, parse
from fissure.engine.workflows.plans.schedule import read_plan
from fissure.engine.workflows.plans.view import PlanView, SubjectView


class PlanService:
    def __init__(self, session: ProjectSession) -> None:
        self._session = session

    def paper(self, name: str) -> PlanView:
        paper = paper_named(name)
        view = self._view(parse(preset_path(name)), "reproduce", {"paper": name})
        return replace(view, citation=paper.citation, claim=paper.claim)

    def plan(self, path: Path) -> PlanView:
        return self._view(read_plan(path), "plan", {"file": str(path.resolve())})

    def _view(self, plan: Plan, method: str, settings: dict[str, str]) -> PlanView:
        project = self._session.project
        model = chosen_inputs(project).model
        shape = project.model_info(model).input_shape if model else (1, 28, 28)
        subjects = {
            key: SubjectView(one.title, one.train is not None and one.data in STANDARD_SETS)
            for key, one in plan.subjects.items()
        }
        return PlanView(
            method=method,
            settings=settings,
            title=plan.title,
            about=plan.about,
            steps=tuple(plan.steps),
            sizes=tuple(plan.size_names),
            subjects=subjects,
            alike=most_alike(plan, shape),
            tables=plan.tables,
            scalable=bool(plan.samples),
        )

    def start(self, name: str, settings: Mapping[str, object], seed: int, title: str) -> Work[str]:
        """Records a run on the chosen model, or first brings in the subject or the demo."""
        session, method = self._session, method_named(name)
        params, inputs = build(method.params, settings), chosen_inputs(session.project)
        assert isinstance(params, Choices)
        with session.project_with_file(title) as project:
            if params.subject or not inputs.data:
                had_images = inputs.data
                inputs = yield from set_up_for(project, method, settings, Request(), session.device)
                if not had_images:
                    choose_inputs(project, inputs)
            run = runner.start(project, name, settings, inputs, seed, numbers_its_parts=True)
            set_label(project, run_key(run), Label(title))
            return run

    def report(self, run: str) -> Work[Path]:
        project = self._session.project
        assert project.file
        path = project.file.path
        target = unused_path(path.with_name(f"{path.stem} run {run}.html"))
        yield from write_report(project, [run], target)
        return target
