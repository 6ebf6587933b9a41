"""The ways to put images in order. Each stores its scores as a stage, so that it can resume."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Steps, Work
from fissure.engine.core.wording import counted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.jobs.params import About
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.attacks.eot import consensus, is_random
from fissure.engine.methods.coverage.criteria import NOTHING, PROFILED, CriterionName
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.coverage.params import NeuronKeys, ScalingKey
from fissure.engine.methods.coverage.profile import profile
from fissure.engine.methods.coverage.surprise import ABSENT, Surprise, unseen_notes
from fissure.engine.methods.coverage.surprise_reference import own_rows, usual_vectors, vectors_of
from fissure.engine.methods.selection.cam import additional_order
from fissure.engine.methods.selection.scores import logit_scores
from fissure.engine.methods.selection.select.pool import measure_pool
from fissure.engine.methods.uncertainty.mc_dropout import DropoutSampler, choose_dropout
from fissure.engine.methods.uncertainty.method import PlacementKey, UncertaintyParams
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import Capability, ModelInfo
from fissure.engine.results.blocks import Gist, Note, Result
from fissure.engine.results.columns import Columns

By = Literal["pd", "deepgini", "pcs", "vro", "zol", "fol", "surprise", "coverage", "random"]
PAPER = (
    'Li, Zhang, Yan, Zhang, Zhang and Tse, "PEACEPACT: Prioritizing Examples to Accelerate '
    'Perturbation-Based Adversary Generation for DNN Classification Testing"'
)
_ANSWERS = "answers"
_SLOPES = {"linf": "within the L∞ budget", "l2": "as the gradient's length"}
_STORED_ROWS = 8192
_MOST_ITEMS = 2**24  # images times neurons, which the greedy order holds at once


@dataclass(frozen=True, kw_only=True)
class OrderingKeys(NeuronKeys):
    scaling: ScalingKey = "means"  # under "map", a residual network's images all cover nothing
    surprise: Annotated[
        Literal["dsa", "lsa"],
        About("Kind of surprise", "dsa goes by distance, and lsa by likelihood.", advanced=True),
    ] = "dsa"
    coverage: Annotated[
        Literal["cam", "ctm"],
        About(
            "Order by coverage",
            "cam takes next the image that adds the most; ctm sorts by what each covers alone.",
            advanced=True,
        ),
    ] = "cam"
    criterion: Annotated[
        CriterionName, About("Coverage criterion", "What counts as covered.", advanced=True)
    ] = "nc"
    passes: Annotated[
        int | None,
        About(
            "VRO passes",
            "Auto chooses as Uncertainty does.",
            low=1,
            high=10_000,
            advanced=True,
        ),
    ] = None
    rate: Annotated[
        float | None,
        About(
            "VRO dropout rate", "Auto chooses as Uncertainty does.", low=0, high=0.95, advanced=True
        ),
    ] = None
    placement: PlacementKey = None

    def sized(self, model: Classifier) -> Self:
        asked = UncertaintyParams(passes=self.passes, rate=self.rate, placement=self.placement)
        dropout = asked.sized(model)
        return replace(self, passes=dropout.passes, placement=dropout.placement)

    def title(self, by: str) -> str:
        kinds = {"surprise": self.surprise, "coverage": f"{self.criterion}, {self.coverage}"}
        return ORDERINGS[by].title + (f" ({kinds[by].upper()})" if by in kinds else "")


@dataclass(frozen=True)
class Ranking:
    order: np.ndarray  # rows, the most urgent first
    score: np.ndarray
    columns: Columns = field(default_factory=dict)  # further ones that are worth keeping
    notes: tuple[Note, ...] = ()

    @property
    def ranks(self) -> np.ndarray:
        return np.argsort(self.order) + 1


Ranker = Callable[[Job, OrderingKeys, ImageSet], Work[Ranking]]


@dataclass(frozen=True)
class Ordering:
    title: str
    first: str  # what comes first, in words
    rank: Ranker
    needs: Capability | None = None
    reads_labels: bool = False
    cost: float = 0.0  # in passes over the images, for the progress bar

    def obstacle(self, model: ModelInfo, labelled: bool) -> UserError | None:
        remedy = "Rank by pd, deepgini or pcs, which need only the model's answers."
        if self.needs and self.needs not in model.capabilities:
            cause = f"{self.title} needs the model's {self.needs}, which {model.name} hides."
            return UserError(cause, remedy)
        if self.reads_labels and not labelled:
            return UserError(f"{self.title} needs labels, and the images have none.", remedy)
        return None


def has_labels(job: Job, images: ImageSet) -> bool:
    """A changed image always has a label: at the least, the answer for its original."""
    return job.data_of(images).labelled or SetRef(images.bank.key).run is not None


def answered(job: Job, images: ImageSet) -> Work[ImageSet]:
    """The images with every score that their logits give. All orderings start from these."""
    # Without labels every answer would be listed as correct, with a loss to match.
    unknown = () if has_labels(job, images) else ("correct", "zol")

    def measure(batch: Batch) -> Steps[Findings]:
        yield None
        model, pixels = job.model, batch.images
        logits = consensus(model, pixels)[0] if is_random(model, pixels) else model.logits(pixels)
        scores = logit_scores(logits, batch.labels.cpu().numpy())
        return {name: values for name, values in scores.items() if name not in unknown}

    return (yield from job.per_image(_ANSWERS, images, measure))


def while_scoring(job: Job) -> Result:
    """The images are there to look at, but no other method may take them for a ranked set."""
    images = job.stage(_ANSWERS)
    if images is None:
        return Result()
    gist = Gist(f"The model has answered {counted(len(images), 'image')}, and none is ranked yet.")
    note = Note("These images are not in order yet: that comes when all have been scored.")
    return Result({}, (gist, note), (job.shown(_ANSWERS, images, reference=True),))


def store(
    job: Job, stage: str, name: str, images: ImageSet, columns: Columns, order: np.ndarray
) -> Steps[None]:
    """Stores the images in that order, without copying their pixels."""
    for start in range(len(job.stage(stage) or ()), len(order), _STORED_ROWS):
        yield start / len(order)
        rows = order[start : start + _STORED_ROWS]
        job.append(stage, images.take(rows), {k: v[rows] for k, v in columns.items()}, name=name)


def stored_whole(job: Job, stage: str) -> ImageSet | None:
    """What `store` has stored, once that is every image."""
    images = job.stage(stage)
    return images if images and len(images) == len(job.stage(_ANSWERS) or ()) else None


def _highest_first(score: np.ndarray) -> np.ndarray:
    return np.argsort(-score, kind="stable")


def _by_column(name: str, sign: int) -> Ranker:
    def rank(job: Job, keys: OrderingKeys, images: ImageSet) -> Work[Ranking]:
        yield from ()
        return Ranking(np.lexsort((images["logit_gap"], sign * images[name])), images[name])

    return rank


def _by_chance(job: Job, keys: OrderingKeys, images: ImageSet) -> Work[Ranking]:
    yield from ()
    score = np.random.default_rng(job.random("order").initial_seed()).random(len(images))
    return Ranking(_highest_first(score), score)


def _by_vro(job: Job, keys: OrderingKeys, images: ImageSet) -> Work[Ranking]:
    phases = Phases({"dropout": 3, "sample": 7})
    dropouts = yield from phases.run("dropout", choose_dropout(job, keys.placement, keys.rate))
    sampler, passes = DropoutSampler(job.model, dropouts), keys.passes
    assert passes

    def measure(batch: Batch) -> Steps[Findings]:
        return {"vro": (yield from sampler.measure(batch.images, passes, batch.draws))["vro"]}

    vro = (yield from phases.run("sample", job.per_image("vro", images, measure)))["vro"]
    note = Note(dropouts.described(passes))
    return Ranking(_highest_first(vro), vro, {"vro": vro}, (note,))


def _by_fol(job: Job, keys: OrderingKeys, images: ImageSet) -> Work[Ranking]:
    measured = yield from measure_pool(job, "fol", images)
    fol, kind, percentile = measured["fol"], measured["fol_kind"], np.empty(len(images))
    for name in (kinds := np.unique(kind)):  # the two kinds have different units
        own = np.flatnonzero(kind == name)
        percentile[own[_highest_first(fol[own])]] = np.arange(len(own)) / len(own)
    text = f"The slope of the loss is measured {' and '.join(_SLOPES[name] for name in kinds)}."
    if len(kinds) > 1:
        text += " Each kind is ranked alone, and the two lists are woven together."
    return Ranking(_highest_first(-percentile), fol, {"fol": fol, "fol_kind": kind}, (Note(text),))


def _by_surprise(job: Job, keys: OrderingKeys, images: ImageSet) -> Work[Ranking]:
    neurons, phases = Neurons(job.model, keys.layers), Phases({"reference": 3, "score": 2})
    learning = usual_vectors(job, neurons, keys.reference)
    vectors, reference = yield from phases.run("reference", learning)
    surprise = Surprise(*vectors)

    def measure(batch: Batch) -> Steps[Findings]:
        yield None
        return surprise.measure(*vectors_of(neurons.read_all(batch.images)), batch.columns["own"])

    located = replace(images, columns={"own": own_rows(job, reference, images)})
    measured = yield from phases.run("score", job.per_image("surprise", located, measure))
    columns = {name: measured[name] for name in ("lsa", "dsa", "unseen_class")}
    notes = reference.note(), *unseen_notes(int(columns["unseen_class"].sum()))
    return Ranking(_highest_first(columns[keys.surprise]), columns[keys.surprise], columns, notes)


def _by_coverage(job: Job, keys: OrderingKeys, images: ImageSet) -> Work[Ranking]:
    neurons, usual = Neurons(job.model, keys.layers), None
    notes = [Note(f"Coverage counts {neurons}.")]
    phases = Phases({"profile": 5 if keys.criterion in PROFILED else 0, "cover": 4, "order": 1})
    if keys.criterion in PROFILED:
        usual = yield from phases.run("profile", profile(job, neurons, keys.reference))
        notes.append(usual.reference.note())
        inside = np.count_nonzero(own_rows(job, usual.reference, images) != ABSENT)
        if inside and keys.criterion != "kmnc":
            text = (
                f"The usual ranges were learnt from {inside:,} of these very images. Unless they "
                "have been changed, they cannot leave those ranges, and so come last."
            )
            notes.append(Note(text, "warning"))
    criterion, greedy = keys.criterion_named(keys.criterion, neurons, usual), keys.coverage == "cam"
    stride = math.ceil(len(images) * neurons.count / _MOST_ITEMS)

    def measure(batch: Batch) -> Steps[Findings]:
        yield None
        items = criterion.items(neurons.read_all(batch.images))
        kept = {"items": items[:, ::stride].int()} if greedy else {}
        return {"covered": (items != NOTHING).sum(1), **kept}

    measured = yield from phases.run("cover", job.per_image("coverage", images, measure))
    order, score = _highest_first(measured["covered"]), measured["covered"]
    if not score.any():
        notes.append(Note("No image covers anything, so the order is unchanged.", "warning"))
    elif greedy:
        order, score = yield from phases.run("order", additional_order(measured["items"], score))
        text = f"The first {np.count_nonzero(score):,} images cover all that the set covers"
        if stride > 1:
            text += f", judged by one neuron in {stride} to save memory"
        notes.append(Note(f"{text}. The rest follow by what each covers alone."))
    elif keys.criterion in ("kmnc", "tknc"):
        text = f"Under {keys.criterion.upper()} all images cover about as much, so CTM says little."
        notes.append(Note(text, "warning"))
    return Ranking(order, score, notes=tuple(notes))


ORDERINGS = {
    "pd": Ordering("PD", "closest calls", _by_column("pd", 1)),
    "deepgini": Ordering("DeepGini", "most hesitant", _by_column("gini", -1)),
    "pcs": Ordering("PCS", "least confident", _by_column("pcs", 1)),
    "vro": Ordering("VRO", "least stable", _by_vro, needs="layers", cost=50),
    "zol": Ordering("ZOL", "highest loss", _by_column("zol", -1), reads_labels=True),
    "fol": Ordering("FOL", "steepest loss", _by_fol, needs="gradients", reads_labels=True, cost=3),
    "surprise": Ordering("Surprise", "most surprising", _by_surprise, needs="layers", cost=10),
    "coverage": Ordering("Coverage", "widest coverage", _by_coverage, needs="layers", cost=2),
    "random": Ordering("Random", "any", _by_chance),
}
