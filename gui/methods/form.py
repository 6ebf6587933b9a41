"""One method's form: what it is to work on, and its settings."""

from collections.abc import Mapping

from PySide6.QtWidgets import QWidget

from fissure.engine.app.window.views import MethodView, Overview, RunEntry
from fissure.engine.jobs.method import Step, Takes
from fissure.engine.jobs.params import About, Field
from fissure.engine.jobs.run_info import Inputs, RunInfo, SetRef
from fissure.gui.methods.fields import SettingsForm, labelled
from fissure.gui.methods.pickers import Picker, SetPicker
from fissure.gui.state.workbench import Workbench

_LIMIT = "limit"
_ABOUT_SEED = About(
    "Seed", "The same seed gives the same result.", low=0, high=2**53, advanced=True
)
_SEED = Field("seed", "int", default=0, about=_ABOUT_SEED)


def _limit_field(method: MethodView) -> tuple[Field, ...]:
    help = "How many images to draw at random. Auto takes all, or what the method chooses."
    about = About("How many", help, low=1)
    if Takes.EVALUATION in method.takes or (method.step == Step.HARDEN and not method.usual_limit):
        about = About("How many images", help, low=1, advanced=True)
    elif not {Takes.SEEDS, Takes.SETS} & set(method.takes):
        return ()
    default = None if about.advanced else method.usual_limit
    return (Field(_LIMIT, "int", default=default, about=about, optional=True),)


class MethodForm(SettingsForm):
    def __init__(self, method: MethodView, titles: Mapping[str, str]) -> None:
        images = models = None
        extra: list[QWidget] = []
        if {Takes.SEEDS, Takes.SETS} & set(method.takes):
            images = SetPicker(several=Takes.SETS in method.takes)
            help = "The images to work on: imported, or made by a run."
            extra.append(labelled("Images", images, help))
        if Takes.SECOND_MODEL in method.takes:
            models = Picker("models", "None", several=False)
            extra.append(labelled("Against", models, "Another of the project's models."))
        elif Takes.OTHER_MODELS in method.takes:
            models = Picker("models", "None")
            extra.append(labelled("Further models", models, "Others of the project's models."))
        super().__init__((*_limit_field(method), *method.fields, _SEED), extra, titles)
        self._method, self.images, self.models = method, images, models
        self._first_model: str | None = None
        for picker in filter(None, (images, models)):
            picker.edited.connect(self.edited)

    def follow(self, bench: Workbench) -> None:
        """Offer what the project now holds."""
        overview = bench.overview
        if "most_seeds" in (automatic := overview.automatic.get(self._method.name, {})):
            # Where the method will choose a few seeds, it needs all the images to choose from.
            self.set_default(_LIMIT, None if automatic["most_seeds"] else self._method.usual_limit)
        if self.images:
            self.images.offer({**self._imported(bench), **_made_sets(bench)})
        if self.models:
            first = overview.chosen.model
            self.models.offer(
                {id: overview.model_name(id) for id in overview.models if id != first}
            )
            stale = first != self._first_model or not self.models.chosen
            if stale and overview.counterpart and Takes.SECOND_MODEL in self._method.takes:
                self.models.choose([overview.counterpart])
            self._first_model = first

    def set_against(self, model: str | None) -> None:
        if (
            self.models
            and model in self.models.offered
            and Takes.SECOND_MODEL in self._method.takes
        ):
            self.models.choose([model])

    def _imported(self, bench: Workbench) -> dict[object, str]:
        if Takes.SEEDS not in self._method.takes:
            return {"evaluation": self._method.without_sets}
        roles = ["evaluation", "calibration"]
        if bench.overview.chosen.train_data:
            roles.append("training")
        return {role: f"{role.capitalize()} images" for role in roles}

    def request(self) -> tuple[dict[str, object], Inputs, int]:
        settings = self.values()
        limit, seed = settings.pop(_LIMIT, None), settings.pop(_SEED.key)
        assert isinstance(seed, int) and (limit is None or isinstance(limit, int))
        inputs = Inputs(
            sets=self.images.sets if self.images else (),
            seeds=self.images.role if self.images else "evaluation",
            others=tuple(self.models.chosen) if self.models else (),
            sample=limit,
        )
        return settings, inputs, seed

    def recall(self, run: RunInfo) -> None:
        """Fills the form as it was when that run was started."""
        self.fill({**run.params, _LIMIT: run.inputs.limit, _SEED.key: run.seed})
        taken = (run.inputs.sets or (run.inputs.seeds,)), run.inputs.others
        for picker, keys in zip((self.images, self.models), taken, strict=True):
            if picker:
                picker.choose([key for key in keys if key in picker.offered])
                picker.offer(picker.offered)


def _made_sets(bench: Workbench) -> dict[SetRef, str]:
    """The sets of runs that change or choose images, each under the run that made it."""
    unchanged = (Step.SET_UP, Step.UNCERTAINTY, Step.DETECT)
    # The parts of other runs are too many to list, and serve their own run.
    runs = bench.overview.runs
    audits = {r.info.id for r in runs if bench.step_of(r) == Step.AUDIT and not r.info.parent}
    return {
        ref: _set_title(bench.overview, run, name)
        for run in runs
        if run.info.complete and bench.step_of(run) not in unchanged
        if run.info.parent in (None, *audits)
        for name, ref in run.sets.items()
        if ref.run == run.info.id
    }


def _set_title(overview: Overview, run: RunEntry, name: str) -> str:
    maker = "" if name.startswith(run.title) else f"{run.name}, "
    origin = " (from training images)" if _from_training(overview, run) else ""
    return f"Run {run.info.id}: {maker}{name}{origin}"


def _from_training(overview: Overview, run: RunEntry) -> bool:
    """Whether the run began with training images. Only such sets can be learned from."""
    inputs = run.info.inputs
    if not inputs.sets:
        return inputs.seeds == "training"
    makers = (overview.run(ref.run) for ref in inputs.sets)
    return all(maker and _from_training(overview, maker) for maker in makers)
