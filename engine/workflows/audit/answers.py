"""Each scenario's question and answer, in words for someone who does not know the field."""

from fissure.engine.core.wording import counted, joined, percent
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel
from fissure.engine.methods.corruptions.kinds import NAMED
from fissure.engine.results.blocks import Condition, Scenario, Where, where
from fissure.engine.workflows.audit.assessment import ATTACKED, UNCHANGED
from fissure.engine.workflows.audit.doubts import MISREAD_IMAGES
from fissure.engine.workflows.audit.params import AuditParams, ScenarioKey
from fissure.engine.workflows.audit.scenario import ScenarioConclusion
from fissure.engine.workflows.audit.verdict import Criterion, decide

# Each is put so that "Yes" is a pass.
_QUESTIONS = {
    "ordinary": "Is it right on images like these?",
    "conditions": "Does it hold when images are poor?",
    "attacker": "Does it resist being fooled on purpose?",
}
SUBJECTS = {
    "ordinary": "ordinary images",
    "conditions": "poor images",
    "attacker": "deliberate attack",
}
_OPENINGS = {"pass": "Yes.", "fail": "No.", "inconclusive": "Not sure."}
_MOST_CONDITIONS_NAMED = 3
# In the order in which they explain an answer best.
_DOUBTS = {
    "class_level": "the wrong folders may have been taken for the classes",
    "near_chance": "the model seems to be set up wrongly",
    "self_labelled": "the images have no labels",
    "in_training": "the model was trained on these images",
    "training_part": "the model may have been trained on these images",
    "copies": "that rests on copies among the images",
    "one_class": "the images are all of one class",
    "bit_depth": "the images' bit depth is a guess",
    "preprocessing": "how the model takes its images is a guess",
    "class_order": "which output is which class is a guess",
    "architecture": "the model's architecture is a guess",
    "input_size": "the model's input size is a guess",
    "rival_reading": "that rests on a guess about the model",
    "no_gradients": "the strongest attacks cannot run on this file",
    "masked_gradients": "the model misleads the attacks that were tried",
    "no_budget": "the attacker was allowed no change",
    "weak_class": "a small class does badly",
    "suspect_class": "one class does badly on the few images that were tried",
    "cut_short": "the time ran out",
    "quick": "a Quick audit does too little to confirm that",
}
_UNMEASURED = ("self_labelled", "cut_short")  # the doubts that can leave a scenario without figures


def unsettled(key: ScenarioKey, params: AuditParams) -> Scenario:
    return Scenario(
        key, _QUESTIONS[key], None, "The audit has not got this far.", key in params.require
    )


def answered(found: ScenarioConclusion, params: AuditParams, advice: str) -> Scenario:
    doubts = [text for key, text in found.doubts.items() if key != "rival_reading"]
    reasons = (*decide(found.criteria, doubts, advice).reasons, *found.objections)
    deciding = _deciding(found)
    answer = f"{_OPENINGS[found.outcome]} {_sentence(found, deciding, params)}"
    if found.edits_decide:
        answer += " This answer depends on a reviewer's edits."
    return Scenario(
        found.key,
        _QUESTIONS[found.key],
        found.outcome,
        answer,
        found.key in params.require,
        tuple(dict.fromkeys(reasons)),
        _mistakes(found.key, deciding),
    )


def _deciding(found: ScenarioConclusion) -> Criterion | None:
    """The criterion that says most: missed before open, and the whole before a class."""

    def rank(one: Criterion) -> tuple[int, bool, float]:
        state = ("missed", "open", "met").index(one.state)
        return state, one.class_name is not None, one.measured.value - one.required

    return min(found.criteria, key=rank, default=None)


def _sentence(found: ScenarioConclusion, deciding: Criterion | None, params: AuditParams) -> str:
    doubt = next((words for key, words in _DOUBTS.items() if key in found.doubts), None)
    if deciding is None:
        doubt = next((_DOUBTS[key] for key in _UNMEASURED if key in found.doubts), doubt)
        return f"This could not be measured, as {doubt}." if doubt else "This was not examined."
    if not deciding.measured.total:
        return f"There are no images of “{deciding.class_name}”, which has a criterion of its own."
    figure, required = _figure(found, deciding, params), percent(deciding.required)
    if found.outcome != "inconclusive":
        return f"{figure}; a pass needs {required}."
    if found.objections:
        misread = (key for key in MISREAD_IMAGES if key in found.doubts)
        doubt = _DOUBTS["rival_reading" if "rival_reading" in found.doubts else next(misread)]
    elif deciding.state == "open" and "quick" in found.doubts:
        return f"{figure}. Only a Standard audit can tell if it reaches {required}."
    elif deciding.state == "open" and not (doubt and deciding.upper_bound_only):
        return f"{figure}. More images are needed to tell if it reaches {required}."
    return f"{figure}, where a pass needs {required}, but {doubt}."


def _figure(found: ScenarioConclusion, deciding: Criterion, params: AuditParams) -> str:
    rate, missed = deciding.measured, deciding.state == "missed"
    images = f"the “{deciding.class_name}” images" if deciding.class_name else "the images"
    share = f"{'only ' * missed}{_rounded(deciding)}" if rate.hits else "none"
    right = f"right on {share} of {images} ({rate.counts()})"
    if found.key == "ordinary":
        return f"It is {right}"
    if found.key == "attacker":
        return f"With {_allowed_change(params.threat_model)}, it stays {right}"
    assert deciding.condition
    noun = NAMED[deciding.condition].noun
    tried = [one for one in found.criteria if one.class_name is None]
    broken = sorted((one for one in tried if one.state == "missed"), key=lambda c: c.measured.value)
    if len(broken) > 1:
        names = [NAMED[one.condition or ""].noun for one in broken[:_MOST_CONDITIONS_NAMED]]
        names += [counted(len(broken) - len(names), "other")] * (len(broken) > len(names))
        return f"It breaks under {joined(names)}. At worst it is {right}"
    if len(tried) > 1 and not missed:
        return f"Under {noun}, the hardest of {len(tried)} conditions, it is {right}"
    return f"Under {noun} it is {right}"


def _rounded(criterion: Criterion) -> str:
    """In whole percents, unless that would hide how it stands to the line, to none or to all."""
    value = criterion.measured.value
    is_close = any(abs(value - mark) < 0.01 for mark in (criterion.required, 0, 1))
    return percent(value if is_close else round(value, 2))


def _allowed_change(threat_model: ThreatModel) -> str:
    if threat_model.norm == "l2":
        return f"a chosen change of length {threat_model.epsilon:.3g}"
    return f"each pixel changed by up to {threat_model.epsilon * LEVELS:.3g} in 255"


def _mistakes(key: ScenarioKey, deciding: Criterion | None) -> Where | None:
    if deciding is None:
        return None
    if key == "conditions":
        return deciding.images
    own = deciding.images or where(set=UNCHANGED if key == "ordinary" else ATTACKED)
    return (*own, Condition("correct" if key == "ordinary" else "robust", "=", False))
