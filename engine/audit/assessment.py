"""Sets the evidence against the criteria, and gathers whatever stands in the way of a pass."""

import numpy as np

from fissure.engine.attacks.budget import LEVELS
from fissure.engine.audit.criteria import AuditParams, Preset, class_minima
from fissure.engine.audit.evidence import ATTACKED, UNCHANGED, Evidence
from fissure.engine.audit.figures import CLEAN_NAME, ROBUST_NAME
from fissure.engine.audit.plan import ATTACK, Plan, usual_sample
from fissure.engine.audit.verdict import TAIL, Criterion
from fissure.engine.job import Job
from fissure.engine.results import Cell, Table, Verdict, where
from fissure.engine.running import child
from fissure.engine.stats import Rate, percent

_STATES = {"met": "Met", "missed": "Not met", "open": "Not settled"}


def criteria_of(evidence: Evidence, params: AuditParams, plan: Plan) -> list[Criterion]:
    """Always over the whole of the planned sample: stopping early must not choose the images."""
    job, images = evidence.job, evidence.images
    if len(images) < plan.sample:
        return []
    unattacked = evidence.attacked is None or len(evidence.attacked.images) < plan.sample
    assert params.min_clean_accuracy is not None and params.min_robust_accuracy is not None
    clean = params.min_clean_accuracy, params.min_class_clean_accuracy
    robust = params.min_robust_accuracy, params.min_class_robust_accuracy
    measures = [
        ("clean_accuracy", CLEAN_NAME, images["correct"], UNCHANGED, clean),
        ("robust_accuracy", ROBUST_NAME, evidence.standing, ATTACKED, robust),
    ]
    if (chances := evidence.chances) is not None:
        # A random model is asked once in use, and then errs more often than its average answer.
        name = f"{ROBUST_NAME} in a single pass"
        measures.append(("mean_robust_accuracy", name, chances, ATTACKED, robust))
    present = np.unique(job.imported("evaluation").labels).tolist()
    overall, by_class = [], []
    for key, name, right, shown, (least, text) in measures:
        if shown == UNCHANGED and not job.data.labelled:
            continue  # the model would only be agreeing with itself
        partial = unattacked and shown == ATTACKED
        overall.append(Criterion(key, name, Rate.of(right), least, where(set=shown), None, partial))
        for number, share in class_minima(text, job.info, present).items():
            called, rate = job.info.class_names[number], Rate.of(right[images.labels == number])
            among = where(set=shown, label=number)
            by_class.append(
                Criterion(key, f"{name} for “{called}”", rate, share, among, called, partial)
            )
    return overall + by_class


def doubts_of(job: Job, params: AuditParams, evidence: Evidence | None) -> dict[str, str]:
    """Each by its key: why no figure could give a pass, and what would settle it."""
    doubts = {}
    if params.preset == "quick":
        doubts["quick"] = (
            "A Quick audit attacks only briefly, so it can fail a model but never pass one. Run a "
            "Standard audit."
        )
    if job.kept_as("cut-short", bool):
        doubts["cut_short"] = (
            "The time budget ran out before the audit had finished. Run it with a longer budget, "
            "or with none."
        )
    if not job.data.labelled:
        doubts["self_labelled"] = (
            "The images have no labels, so the model's own answers stood in for the truth. Audit "
            "it on images that people have labelled."
        )
    if "architecture" in job.info.assumed:
        doubts["architecture"] = (
            "The model's file does not say how its layers are arranged, so that had to be "
            "assumed. Ask its maker, confirm the architecture in Set up (--arch on the command "
            "line), and audit it again."
        )
    if "gradients" not in job.info.capabilities:
        doubts["no_gradients"] = (
            "The strongest attacks need to see inside the model, and this file does not allow "
            "that. Ask its maker for a form that does, such as ONNX with standard layers."
        )
    budget = params.budget
    if budget.epsilon == 0 or (budget.quantize and budget.epsilon * LEVELS < 1 - 1e-6):
        doubts["no_budget"] = (
            "The budget ε is too small to let any image change, so nothing was attacked. Raise "
            "it to 1/255 or more."
        )
    if evidence and _near_chance(evidence):
        doubts["near_chance"] = (
            "The model does little better than guessing, which usually means that it was set up "
            "wrongly. Check the preprocessing and the classes in Set up."
        )
    attack = child(job, ATTACK) if "no_gradients" not in doubts else None
    if attack and (signs := job.workspace.result(attack.run.id).summary.get("unresolved")):
        further = "Run a Thorough audit, or have" if params.preset != "thorough" else "Have"
        doubts["masked_gradients"] = f"{' '.join(signs)} {further} a specialist attack it."
    return doubts


def caveats(
    job: Job, verdict: Verdict, doubts: dict[str, str], evidence: Evidence | None
) -> list[str]:
    """What may mean that the set-up was judged and not the model, or only a part of the model."""
    suspect = ("near_chance", "architecture", "self_labelled") if verdict.outcome == "fail" else ()
    told = [doubts[key] for key in suspect if key in doubts]
    if "preprocessing" in job.info.assumed:
        told.append(
            "The model's file does not say how images must be prepared for it, so that was found "
            f"by trial ({job.info.preprocessing}). The result holds only if its maker agrees."
        )
    seen = len(np.unique(evidence.images.labels)) if evidence else job.info.classes
    if verdict.outcome == "pass" and seen < job.info.classes:
        told.append(
            f"The sample shows only {seen:,} of the model's {job.info.classes:,} classes, so this "
            "says nothing about the others."
        )
    return told


def _near_chance(evidence: Evidence) -> bool:
    chance = 1 / evidence.job.info.classes
    return bool(evidence.images["correct"].mean() <= chance + 0.2 * (1 - chance))


def more_images(job: Job, params: AuditParams, plan: Plan) -> str:
    available = len(job.imported("evaluation"))
    if plan.sample >= available:
        return f"All {available:,} evaluation images were used, so more must be collected."
    used = f"This audit used {plan.sample:,} of the {available:,} evaluation images."
    if plan.sample < min(job.inputs.limit or usual_sample(job, params.preset), available):
        return f"{used} A longer time budget allows more."
    if job.inputs.limit or params.preset == "thorough":
        return f"{used} Raise the number of images (--limit on the command line)."
    larger: Preset = "standard" if params.preset == "quick" else "thorough"
    count = min(usual_sample(job, larger), available)
    return f"{used} A {larger.capitalize()} audit uses {count:,}."


def criteria_table(criteria: list[Criterion]) -> Table:
    rows = []
    for criterion in criteria:
        rate = criterion.measured
        low, high = rate.bounds(TAIL)
        texts = (
            criterion.name,
            percent(criterion.least),
            f"{percent(rate.value)}\n{rate.counts()}" if rate.total else "No images",
            "Not known" if criterion.partial else f"{100 * low:.1f}%",
            f"{100 * high:.1f}%",
            _STATES[criterion.state],
        )
        rows.append(tuple(Cell(text, criterion.images) for text in texts))
    return Table(
        "Criteria",
        "These were set before the audit began. A sample can mislead, so a criterion is met only "
        "if the “at least” figure reaches it, and not met only if the “at most” figure falls "
        "short. Each of those holds with 95% confidence.",
        ("Criterion", "Required", "Measured", "At least", "At most", "Outcome"),
        tuple(rows),
    )
