"""The steps, and the few tools that each opens on, in the words of someone with a question."""

from typing import NamedTuple

from fissure.engine.app.window.views import MethodView, Overview
from fissure.engine.jobs.method import Step


class StepWords(NamedTuple):
    title: str
    icon: str
    purpose: str


STEPS = {
    Step.SET_UP: StepWords(
        "Set up", "tray-arrow-down", "Add a model and images, and check what was understood"
    ),
    Step.AUDIT: StepWords(
        "Audit", "clipboard-check-outline", "Get pass, fail or inconclusive, with the evidence"
    ),
    Step.ATTACK: StepWords(
        "Try to fool it", "flash-outline", "Find small changes that make the model answer wrongly"
    ),
    Step.UNCERTAINTY: StepWords(
        "See how sure it is", "scatter-plot-outline", "See how sure and how steady the answers are"
    ),
    Step.GENERATE: StepWords("Find rare failures", "dna", "Search for failures that attacks miss"),
    Step.PRIORITISE: StepWords(
        "Pick images", "sort-descending", "Choose the images to label, attack or learn from first"
    ),
    Step.DETECT: StepWords("Catch attacks", "radar", "Try ways of noticing an attack"),
    Step.HARDEN: StepWords(
        "Harden it", "shield-outline", "Make a model that stands up better, and attack it afresh"
    ),
}


class Tool(NamedTuple):
    """`on_small` and `on_costly` are rough costs for each image, counted in times of scoring it.

    They hold for the usual settings, which differ for a costly model. A tool that learns has
    neither, because its time follows from the training images and from what the user allows.
    `python -m benchmarks.tool_times` measures them.
    """

    method: str
    question: str
    needs: str
    on_small: float | None = None
    on_costly: float | None = None
    most_images: int | None = None  # if a setting of its own limits them


_LABELLED, _ANY = "labelled images", "images, labelled or not"

# The first of a step that can run is the one recommended.
TOOLS = {
    Step.AUDIT: (
        Tool("audit", "What can the model be trusted with?", _LABELLED, 1300, 33),
        Tool("slices", "Which kinds of image does it get wrong?", _LABELLED, 3, 1),
        Tool("data-check", "Are my images and labels sound?", _LABELLED, 5, 1),
        Tool("compare-versions", "Is a new version better?", "a second model", 1300, 33),
    ),
    Step.ATTACK: (
        Tool("worst-case", "How often can a tiny, deliberate change fool it?", _ANY, 150, 10),
        Tool("corruptions", "Does it cope with blur, noise and poor light?", _ANY, 70, 50),
        Tool("fmn", "How small a change is enough to fool it?", _ANY, 220, 9),
    ),
    Step.UNCERTAINTY: (Tool("uncertainty", "Which of its answers is it unsure of?", _ANY, 40, 7),),
    Step.GENERATE: (
        Tool("kuk-gradient", "Can it be wrong and still look sure?", _ANY, 3400, 30),
        Tool("deephunter", "Do small turns, shifts and blurs trip it up?", _ANY, 500, 15),
        Tool("coverage", "Which images are unlike the usual ones?", _ANY, 7, 2),
    ),
    Step.PRIORITISE: (
        Tool("prioritise", "Which images should a person check first?", _ANY, 1, 1),
        Tool(
            "prioritise-evaluation", "Which order finds the mistakes soonest?", _LABELLED, 140, 25
        ),
        Tool("select", "Which failures are worth learning from?", "an earlier attack", 2, 2),
    ),
    Step.DETECT: (
        Tool("combined-detect", "Can an attacked image be noticed?", _LABELLED, 1100, 55),
        Tool("feature-squeezing", "Is a quick, simple check enough?", _LABELLED, 120, 23),
        Tool(
            "defence-matrix", "Which defence holds up best?", _LABELLED, 1700, 65, most_images=500
        ),
    ),
    Step.HARDEN: (
        Tool("harden", "Can I get a model that copes better?", "training images"),
        Tool("compare", "Which of two models is harder to fool?", "a second model", 300, 20),
        Tool("retrain", "Does learning from its failures help?", "training images"),
    ),
}
QUESTIONS = {tool.method: tool.question for tools in TOOLS.values() for tool in tools}


class Pace(NamedTuple):
    seconds: float  # to score one image
    costly: bool


def rough_seconds(tool: Tool, method: MethodView, overview: Overview, pace: Pace) -> float | None:
    cost = tool.on_costly if pace.costly else tool.on_small
    data = overview.data.get(overview.chosen.data or "")
    if cost is None or data is None:
        return None
    return (
        cost * pace.seconds * min(data.count, tool.most_images or method.usual_limit or data.count)
    )


_ROUGH_TIMES = {
    10: "a few seconds",
    40: "under a minute",
    100: "about a minute",
    450: "a few minutes",
    750: "about ten minutes",
    1300: "about a quarter of an hour",
    2700: "about half an hour",
    5400: "about an hour",
    28800: "a few hours",
}


def rough_time(seconds: float) -> str:
    """In words no finer than a rough count deserves."""
    return next((words for most, words in _ROUGH_TIMES.items() if seconds < most), "many hours")
