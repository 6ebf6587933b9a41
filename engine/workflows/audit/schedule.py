"""The steps of an audit, in working order, and the plan that says how many images each one gets.

A method joins the audit by adding one row to `STEPS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import get_args

from msgspec import Struct

from fissure.engine.jobs.context import Job
from fissure.engine.methods.uncertainty.insert_dropout import dropout_sites, has_own_dropout
from fissure.engine.workflows.audit import costs
from fissure.engine.workflows.audit.costs import Costs
from fissure.engine.workflows.audit.params import AuditParams, Preset, ScenarioKey
from fissure.engine.workflows.audit.sample import AuditSample

CLEAN, CLEAN_TOP_UP = "clean", "clean-top-up"
SCREEN, CURVE, ATTACK, TOP_UP = "screen", "curve", "attack", "top-up"
MAP, MAP_ATTACKED = "map", "map-attacked"
CONDITIONS, CONDITIONS_TOP_UP = "corruptions", "corruptions-top-up"
SLICES, DATA_CHECK = "slices", "data-check"

ENOUGH_FOR_EXTRAS = 100  # a time budget that allows fewer images is spent on the verdict alone


class AuditPlan(Struct, frozen=True):
    """The sample and the steps, which are fixed before the work starts and stored."""

    sample: int  # the images to attack and degrade; they are the first of those that are scored
    seconds: dict[str, float]  # the estimate for each step that is to run
    skipped: dict[str, str]  # a step's title -> why not
    drawn: AuditSample | None = None  # without it, the sample is the first evaluation images
    rivals_seconds: float = 0.0
    ordinary_rivals_seconds: float = 0.0  # a part of those
    counts: dict[str, int] = {}  # images for each step; without them, its share of the sample
    costly: bool = False  # the model is, so steps were sized by their operations
    look_every: int = 0  # images, after which the attack may stop; 0 if it may not

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values()) + self.rivals_seconds

    @property
    def steps(self) -> list["AuditStep"]:
        return [step for step in STEPS if step.name in self.seconds]

    @property
    def scored(self) -> int:
        return self.counts.get(CLEAN, self.sample)

    def count(self, step: "AuditStep") -> int:
        rare = self.rare_rows(step)
        return len(rare) if rare else self.counts.get(step.name) or step.count(self.sample)

    def rare_rows(self, step: "AuditStep") -> tuple[int, ...]:
        if self.drawn is None or not step.tops_up:
            return ()
        return self.drawn.scored_top_up if step.name == CLEAN_TOP_UP else self.drawn.top_up

    def examines(self, scenario: ScenarioKey) -> bool:
        return any(step.scenario == scenario for step in self.steps)


@dataclass(frozen=True, kw_only=True)
class AuditStep:
    """One child run of the audit."""

    name: str
    method: str
    title: str
    progress_note: str
    seconds: Callable[[Costs, int], float]  # for that many images
    settings: Callable[[AuditParams, AuditPlan], Mapping[str, object]] = lambda *_: {}
    scenario: ScenarioKey | None = None  # whose verdict rests on it
    presets: tuple[Preset, ...] = get_args(Preset)
    share: float = 1.0  # of the sample, counted from its start
    max_images: int | None = None
    # For a costly model: the operations that it may take, counted in images through ResNet-18,
    # and the fewest images that it is worth running on.
    allowance: Mapping[Preset, float] = field(default_factory=dict, hash=False)
    least_images: int = 1
    all_scored: bool = False  # it takes every scored image, and not only the sample
    whole_data: bool = False  # and if no others are left, the copies and training images too
    raises_doubts: bool = False  # so no time budget may drop it
    tops_up: bool = False  # it takes the further images of rare classes
    input_from: str | None = None  # the step whose images it takes, if that was run
    pauses: bool = False  # it pauses for the next step as soon as that has its images
    live: bool = False  # its plot should fill in by small steps
    obstacle: Callable[[Job], str | None] = lambda _: None
    may_fail: bool = False  # the audit then says so, and goes on
    further_check: bool = False  # its figures go in a table

    def count(self, sample: int) -> int:
        count = max(round(self.share * sample), min(sample, ENOUGH_FOR_EXTRAS))
        return min(count, self.max_images or count)


def _allowance(quick: float, standard: float, thorough: float) -> dict[Preset, float]:
    return {"quick": quick, "standard": standard, "thorough": thorough}


def _no_dropout(job: Job) -> str | None:
    nodes = job.model.graph.nodes()
    if has_own_dropout(nodes) or dropout_sites(nodes)[0]:
        return None
    return f"{job.info.name} has no hidden layer that dropout could be put on."


def _clean_settings(params: AuditParams, _: AuditPlan) -> dict[str, object]:
    return {"alarm_class": params.alarm_class, "alarm_threshold": params.alarm_threshold}


def _threat_settings(params: AuditParams) -> dict[str, object]:
    return {"epsilon": params.epsilon, "norm": params.norm, "quantize": params.quantize}


def attack_settings(params: AuditParams, _: AuditPlan | None = None) -> dict[str, object]:
    return _threat_settings(params) | {"effort": params.preset}


def _curve_settings(params: AuditParams, plan: AuditPlan) -> dict[str, object]:
    steps = costs.curve_steps(params.preset, plan.costly)
    return {"norm": params.norm, "quantize": params.quantize, "steps": steps}


def _map_settings(params: AuditParams, plan: AuditPlan) -> dict[str, object]:
    return {"passes": costs.map_passes(params.preset, plan.costly)}


def _conditions_settings(params: AuditParams, _: AuditPlan) -> dict[str, object]:
    return {
        "kinds": params.conditions,
        "severity": params.severity,
        "min_accuracy": params.min_degraded_accuracy,
        "effort": params.preset,
    }


def _linf_settings(params: AuditParams) -> dict[str, object]:
    """The ε for methods that know only L∞. Under L2 they take their usual budget."""
    epsilon = params.epsilon if params.norm == "linf" else None
    return {"epsilon": epsilon, "quantize": params.quantize}


def _detector_settings(params: AuditParams, plan: AuditPlan) -> dict[str, object]:
    fewer = {} if plan.costly else {"knowing_images": costs.ADAPTIVE_IMAGES}  # or it sizes itself
    return _linf_settings(params) | fewer


STEPS = (
    AuditStep(
        name=CLEAN,
        method="accuracy",
        title="Clean accuracy",
        progress_note="Scoring the unchanged images",
        seconds=Costs.scoring,
        settings=_clean_settings,
        scenario="ordinary",
        all_scored=True,
    ),
    AuditStep(
        name=CLEAN_TOP_UP,
        method="accuracy",
        title="More unchanged images of rare classes",
        progress_note="Scoring rare classes",
        seconds=Costs.scoring,
        scenario="ordinary",
        tops_up=True,
    ),
    AuditStep(
        name=SCREEN,
        method="worst-case",
        title="A cheap first attack",
        progress_note="Trying a cheap attack",
        seconds=Costs.screen,
        settings=lambda params, _: _threat_settings(params) | {"effort": "quick"},
        scenario="attacker",
    ),
    AuditStep(
        name=CURVE,
        method="fmn",
        title="The smallest change that fools the model",
        progress_note="Seeking the smallest changes",
        seconds=Costs.curve,
        settings=_curve_settings,
        scenario="attacker",
        allowance=_allowance(500, 2200, 15_000),
        least_images=8,
        pauses=True,
        live=True,
    ),
    AuditStep(
        name=MAP,
        method="uncertainty",
        title="The uncertainty map",
        progress_note="Measuring uncertainty",
        seconds=Costs.first_map,
        settings=_map_settings,
        share=0.25,
        allowance=_allowance(200, 800, 4000),
        least_images=16,
        input_from=CURVE,
        live=True,
        obstacle=_no_dropout,
    ),
    AuditStep(
        name=ATTACK,
        method="worst-case",
        title="The worst-case attack",
        progress_note="Attacking",
        seconds=Costs.attack,
        settings=attack_settings,
        scenario="attacker",
    ),
    AuditStep(
        name=TOP_UP,
        method="worst-case",
        title="More images of rare classes",
        progress_note="Attacking rare classes",
        seconds=Costs.attack,
        settings=attack_settings,
        scenario="attacker",
        tops_up=True,
    ),
    AuditStep(
        name=MAP_ATTACKED,
        method="uncertainty",
        title="The uncertainty map under attack",
        progress_note="Measuring uncertainty under attack",
        seconds=Costs.map,
        settings=_map_settings,
        share=0.25,
        allowance=_allowance(100, 400, 4000),
        least_images=16,
        input_from=ATTACK,
        obstacle=_no_dropout,
    ),
    AuditStep(
        name=CONDITIONS,
        method="corruptions",
        title="Poor conditions",
        progress_note="Degrading images",
        seconds=Costs.conditions,
        settings=_conditions_settings,
        scenario="conditions",
    ),
    AuditStep(
        name=CONDITIONS_TOP_UP,
        method="corruptions",
        title="Rare classes in poor conditions",
        progress_note="Degrading rare classes",
        seconds=Costs.conditions,
        # Against a line of 0 no kind is missed, so each gets every image.
        settings=lambda *given: _conditions_settings(*given) | {"min_accuracy": 0, "levels": False},
        scenario="conditions",
        presets=("standard", "thorough"),
        tops_up=True,
    ),
    AuditStep(
        name=SLICES,
        method="slices",
        title="The search for weak groups of images",
        progress_note="Seeking weak groups of images",
        seconds=Costs.from_kept_features,
        all_scored=True,
        obstacle=lambda job: None if job.data.labelled else "The images have no labels.",
        may_fail=True,
    ),
    AuditStep(
        name=DATA_CHECK,
        method="data-check",
        title="The check of the images",
        progress_note="Checking the images",
        seconds=Costs.data_check,
        all_scored=True,
        whole_data=True,
        raises_doubts=True,
        may_fail=True,
    ),
    AuditStep(
        name="coverage",
        method="coverage",
        title="Coverage",
        progress_note="Measuring coverage",
        seconds=Costs.coverage,
        settings=lambda *_: {"scaling": "means", "reference": costs.REFERENCE_IMAGES},
        presets=("standard", "thorough"),
        share=0.25,
        allowance=_allowance(0, 1500, 7000),
        least_images=50,
        may_fail=True,
        further_check=True,
    ),
    AuditStep(
        name="feature-squeezing",
        method="feature-squeezing",
        title="Detection by squeezing",
        progress_note="Trying a detector",
        seconds=lambda cost, count: cost.detector(count, passes=4),
        settings=_detector_settings,
        presets=("standard", "thorough"),
        max_images=100,
        allowance=_allowance(0, 1500, 25_000),
        least_images=25,
        may_fail=True,
        further_check=True,
    ),
    AuditStep(
        name="mutation-detect",
        method="mutation-detect",
        title="Detection by mutation",
        progress_note="Trying a detector",
        seconds=lambda cost, count: cost.detector(count, passes=2 * costs.MUTANTS),
        settings=lambda *given: _detector_settings(*given) | {"count": costs.MUTANTS},
        presets=("thorough",),
        max_images=100,
        allowance=_allowance(0, 0, 25_000),
        least_images=25,
        may_fail=True,
        further_check=True,
    ),
    AuditStep(
        name="kuk-gradient",
        method="kuk-gradient",
        title="Confident, steady mistakes (KuK's HL)",
        progress_note="Seeking mistakes that look sound",
        seconds=Costs.steady_mistakes,
        settings=lambda params, _: {"pattern": "HL", "most_seeds": 0, **_linf_settings(params)},
        presets=("thorough",),
        max_images=25,
        allowance=_allowance(0, 0, 25_000),
        least_images=10,
        obstacle=_no_dropout,
        may_fail=True,
        further_check=True,
    ),
)
