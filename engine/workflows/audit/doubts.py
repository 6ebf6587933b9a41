"""Whatever stands in the way of a pass, however good the figures, and what a verdict rests on."""

from collections.abc import Sequence

import numpy as np

from fissure.engine.core.wording import percent
from fissure.engine.data.readers.split_names import is_training_split
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.children import child
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.epsilon import usual_epsilon
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.models.guesses import Guess, guesses_of, size_is_guessed
from fissure.engine.results.blocks import Verdict
from fissure.engine.workflows.audit.altered_copies import copies_doubt
from fissure.engine.workflows.audit.assessment import Metric, criteria_of, suspect_class, weak_class
from fissure.engine.workflows.audit.outcomes import Outcomes
from fissure.engine.workflows.audit.params import AuditParams, Preset, ScenarioKey
from fissure.engine.workflows.audit.planning import is_reduced, usual_sample
from fissure.engine.workflows.audit.schedule import ATTACK, CLEAN, TOP_UP, AuditPlan
from fissure.engine.workflows.audit.verdict import outcome_of
from fissure.engine.workflows.gradient_masking import masking_warnings

CUT_SHORT = "cut-short"
MISREAD_IMAGES = ("class_level", "bit_depth")  # doubts that prevent a fail too
_KEYS = {"preprocessing": "preprocessing", "classes": "class_order"}
_SMALL_EPSILON_RATIO = 3  # times less than the usual budget
_UNCHECKED = ("input size", "input", "layout", "layers")  # assumptions that have no rival readings


def doubts_of(
    scenario: ScenarioKey,
    job: Job,
    params: AuditParams,
    plan: AuditPlan,
    clean: Outcomes | None,
    metrics: Sequence[Metric],
) -> dict[str, str]:
    """The doubts by their keys. Each says why there can be no pass, and what would settle it."""
    doubts = (
        _about_effort(scenario, job, params, plan)
        | _about_set_up(job, clean)
        | _about_class_level(job, params, clean)
        | _about_images(job, plan, metrics)
        | copies_doubt(job, plan, metrics)
    )
    if not doubts and is_reduced(job, params.preset, plan, scenario):
        doubts = _about_fewer_images(job, metrics)
    return doubts | _about_attack(job, params) if scenario == "attacker" else doubts


def _about_effort(
    scenario: ScenarioKey, job: Job, params: AuditParams, plan: AuditPlan
) -> dict[str, str]:
    doubts = {}
    # A Quick audit scores as many images as a Standard one, unless its plan is too old to say so.
    if params.preset == "quick" and (scenario != "ordinary" or CLEAN not in plan.counts):
        doubts["quick"] = (
            "A Quick audit attacks and degrades images only briefly, so it can fail a model on "
            "those questions but never pass one. Run a Standard audit."
        )
    if job.kept_as(CUT_SHORT, bool):
        doubts["cut_short"] = (
            "The time budget ran out before the audit had finished. Run it with a longer budget, "
            "or with none."
        )
    return doubts


def _about_set_up(job: Job, clean: Outcomes | None) -> dict[str, str]:
    doubts = {}
    if "architecture" in job.info.assumed:
        doubts["architecture"] = (
            "The model's file does not say how its layers are arranged, so that had to be "
            "assumed. Ask its maker, confirm the architecture in Set up (--arch on the command "
            "line), and audit it again."
        )
    if size_is_guessed(job.info, job.data):
        doubts["input_size"] = (
            "The model takes images of any size, and the one that it was made for had to be "
            "guessed. Ask its maker, give the input size in Set up (--size on the command line), "
            "and audit it again."
        )
    for guess in guesses_of(job.info, job.data):
        if guess.prevents_pass:
            doubts[_KEYS[guess.topic]] = (
                f"Fissure had to guess {guess.subject} ({guess.reading}), and a pass cannot rest "
                f"on that. {how_to_settle(guess)}"
            )
    chance = 1 / job.info.classes
    if clean and clean.rate.value <= chance + 0.2 * (1 - chance):
        doubts["near_chance"] = (
            "The model does little better than guessing, which usually means that it was set up "
            "wrongly. Check the preprocessing and the classes in Set up."
        )
    return doubts


def _about_class_level(job: Job, params: AuditParams, clean: Outcomes | None) -> dict[str, str]:
    """A model that is right often enough bears out the level of folders that was taken."""
    doubt = job.data.class_level_doubt
    is_poor = clean is not None and clean.rate.value < (params.min_clean_accuracy or 0)
    return {"class_level": doubt} if doubt and is_poor else {}


def how_to_settle(guess: Guess) -> str:
    return (
        f"Ask the model's maker: “{guess.question}” Give the answer in Set up ({guess.flags} on "
        "the command line), and audit it again."
    )


def _about_images(job: Job, plan: AuditPlan, metrics: Sequence[Metric]) -> dict[str, str]:
    doubts = {}
    if not job.data.labelled:
        doubts["self_labelled"] = (
            "The images have no labels, so the model's own answers stood in for the truth. Audit "
            "it on images that people have labelled."
        )
    if is_training_split(job.data):
        doubts["training_part"] = (
            "The images are the training part of their collection, so the model may have learnt "
            "from them. Audit it on other images. If it never saw these, name them as a test part."
        )
    if job.data.depth and job.data.depth.weakness:
        doubts["bit_depth"] = job.data.depth.doubt(job.data.name)
    if plan.drawn and plan.drawn.only_training:
        doubts["in_training"] = (
            f"All the evaluation images ({plan.drawn.in_training:,}) are among the training images "
            "too, so they show only what the model remembers. Audit it on images that are new to "
            "it."
        )
    if not metrics or not job.data.labelled:
        return doubts
    outcomes = max((metric.outcomes for metric in metrics), key=lambda one: one.sample)
    if outcomes.sample > 1 and not outcomes.stopped_early and not np.ptp(outcomes.labels):
        doubts["one_class"] = (
            f"All the images are of “{job.info.class_names[outcomes.labels[0]]}”, so a model that "
            "always gave that answer would score 100%. Add images of the other classes."
        )
    elif weakest := weak_class(job, metrics):
        doubts["weak_class"] = (
            f"The model meets the criteria only through its larger classes. {weakest.name} is "
            f"{percent(weakest.measured.value)} ({weakest.measured.counts()}). Add images of that "
            "class, or set a criterion for it."
        )
    return doubts


def _about_fewer_images(job: Job, metrics: Sequence[Metric]) -> dict[str, str]:
    """A class fails only when that is clear, so fewer images must not be a way to hide it."""
    suspect = suspect_class(job, metrics)
    if suspect is None or outcome_of(criteria_of(job, metrics), doubted=False) != "pass":
        return {}
    return {
        "suspect_class": f"{suspect.name} is only {percent(suspect.measured.value)} "
        f"({suspect.measured.counts()}), and more images might fail the model on that class. "
        "Audit it without a limit or a time budget."
    }


def _about_attack(job: Job, params: AuditParams) -> dict[str, str]:
    doubts, epsilon = {}, params.threat_model.epsilon
    if epsilon == 0 or (params.quantize and epsilon * LEVELS < 1 - 1e-6):
        doubts["no_budget"] = (
            "The budget ε is too small to let any image change, so nothing was attacked. Raise "
            "it to 1/255 or more."
        )
    if "gradients" not in job.info.capabilities:
        doubts["no_gradients"] = (
            "The strongest attacks need to see inside the model, and this file does not allow "
            "that. Ask its maker for a form that does, such as ONNX with standard layers."
        )
        return doubts
    for step in (ATTACK, TOP_UP):
        if signs := masking_warnings(child(job, step)):
            further = "Run a Thorough audit, or have" if params.preset != "thorough" else "Have"
            doubts["masked_gradients"] = f"{' '.join(signs)} {further} a specialist attack it."
            break
    return doubts


def small_epsilon_warning(job: Job, threat_model: ThreatModel) -> str:
    """A sentence for the head of the verdict, if ε is far below the usual one."""
    norm = threat_model.norm
    usual = ThreatModel(norm, usual_epsilon(job.info, norm), threat_model.quantize)
    times = usual.epsilon / threat_model.epsilon if threat_model.epsilon else 0
    if times < _SMALL_EPSILON_RATIO:
        return ""
    return (
        f"The attacker had only {_fraction(round(times))} of the usual budget for such images "
        f"({threat_model}, where {usual} is usual)."
    )


def _fraction(parts: int) -> str:
    """One part in so many, in words: "a third", "an 8th"."""
    if parts in (3, 4):
        return "a third" if parts == 3 else "a quarter"
    ending = (
        "th" if parts % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(parts % 10, "th")
    )
    leading = f"{parts:,}".partition(",")[0]
    article = "an" if leading.startswith("8") or leading in ("11", "18") else "a"
    return f"{article} {parts:,}{ending}"


def caveats(
    job: Job,
    params: AuditParams,
    plan: AuditPlan,
    verdict: Verdict,
    doubts: dict[str, str],
    labels: Sequence[np.ndarray],
) -> list[str]:
    """What may mean that the set-up was judged and not the model, or only a part of the model.

    `labels` are those of each figure's images.
    """
    suspect = ("near_chance", "architecture", "self_labelled", "in_training")
    sentences = [doubts[key] for key in suspect if key in doubts and verdict.outcome == "fail"]
    if (depth := job.data.depth) and depth.origin == "inferred" and not depth.weakness:
        sentences.append(depth.text(job.data.name))
    if plan.drawn:
        sentences += plan.drawn.remarks()
    else:
        sentences.append(
            "This audit took the first images, and not a random sample without copies. Run it "
            "again before you rely on it."
        )
    if verdict.outcome != "pass":
        return sentences
    if plan.drawn and any(is_reduced(job, params.preset, plan, key) for key in params.require):
        count = plan.scored if params.require == ("ordinary",) else plan.sample
        sentences.append(
            f"This rests on only {count:,} of the {plan.drawn.available:,} usable images. A weak "
            "class or group can hide among so few."
        )
    sentences += [
        f"The usual order of the classes was assumed, and the answers bear it out: {guess.reading}."
        for guess in guesses_of(job.info, job.data)
        if guess.is_usual
    ]
    if (
        "attacker" in params.require
        and "epsilon" in job.run.asked
        and is_large(job.info.image_side)
    ):
        sentences.append(
            "The budget is the usual one for large images. A model that takes the same images at "
            "64 pixels or fewer gets a harder one, so set ε to compare the two."
        )
    sentences += [text for topic, text in job.info.assumed.items() if topic in _UNCHECKED]
    if (seen := min(len(np.unique(some)) for some in labels)) < job.info.classes:
        sentences.append(
            f"The sample shows only {seen:,} of the model's {job.info.classes:,} classes, so this "
            "says nothing about the others."
        )
    return sentences


def more_images(
    job: Job, params: AuditParams, plan: AuditPlan, scenarios: Sequence[ScenarioKey]
) -> str:
    """How to get more images for those scenarios."""
    available = plan.drawn.available if plan.drawn else len(job.imported("evaluation"))
    only_scored = set(scenarios) == {"ordinary"}
    count = plan.scored if only_scored else plan.sample
    if count >= available:
        return f"All {available:,} usable evaluation images were used, so more must be collected."
    used = f"This audit used {count:,} of the {available:,} usable evaluation images."
    if plan.sample < min(job.inputs.limit or usual_sample(job, params.preset), available):
        return f"{used} A longer time budget allows more."
    if job.inputs.limit or only_scored or params.preset == "thorough":
        return f"{used} Raise the number of images (--limit on the command line)."
    larger: Preset = "standard" if params.preset == "quick" else "thorough"
    more = min(usual_sample(job, larger), available)
    return f"{used} A {larger.capitalize()} audit uses {more:,}."
