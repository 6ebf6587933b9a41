"""The project's pools of mutants.

A recipe fixes an endless sequence of candidates, and a pool is the first so many that pass. So
the rounds that one run has screened serve any later run, whatever count it asks for.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace
from torch import Tensor

from fissure.engine.core.devices import keyed_seed
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Phases, Progress, Work, within
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.cache import CacheEntry
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection.base import LeftOut
from fissure.engine.methods.detection.calibration import outside
from fissure.engine.methods.detection.mutation.layers import Layers, mutable_weights, mutant_share
from fissure.engine.methods.detection.mutation.operators import (
    ModelMutant,
    Operator,
    change_of,
    draw,
)
from fissure.engine.methods.detection.mutation.screening import (
    StoredFeatures,
    count_right,
    needed,
    screen,
)
from fissure.engine.methods.detection.mutation.timing import timed
from fissure.engine.methods.detection.mutation.weights import FlatWeights, WeightChange
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.columns import Columns
from fissure.engine.results.stats import clopper_pearson

USUAL_COUNT = 500
ATTEMPTS_PER_MUTANT = 20
_ROUND, _SMALLEST_ROUND, _ROUND_VALUES = 128, 8, 2**24
_CANDIDATES_PER_RATE, _MOST_HALVINGS = 32, 8
LOWEST_RATE = 1e-6
_LAST_BLOCK_RATES, _ENOUGH_PASS = (0.005, 0.01, 0.02, 0.05, 0.1), 0.75
# The mutants of a last block may cost an image as much as so many runs of the whole network.
_AFFORDABLE_RUNS, _FEWEST = 10, 100


class PoolRecipe(Struct, frozen=True):
    operator: Operator
    rate: float
    count: int
    exact: bool = False
    seed: int = 0
    layers: Layers = "all"
    left_out: LeftOut = ()  # of the screening

    @property
    def question(self) -> dict[str, Any]:
        """Its part in the name of a cached answer, which saved projects fix."""
        unnamed = ("layers", "all"), ("left_out", ())
        return {k: v for k, v in asdict(self).items() if (k, v) not in unnamed}


@dataclass(frozen=True)
class ScreeningTally:
    """The candidates that a pool has needed so far, in order."""

    passed: np.ndarray
    seen: np.ndarray
    right: np.ndarray
    finished: bool

    @property
    def kept(self) -> int:
        return int(self.passed.sum())


@dataclass(frozen=True)
class MutantPool:
    recipe: PoolRecipe
    weights: FlatWeights
    mutants: list[ModelMutant]

    def __len__(self) -> int:
        return len(self.mutants)

    @cached_property
    def masks(self) -> Tensor:
        """Each mutant's neurons, for any operator but GF."""
        return self.weights.masks([mutant.chosen for mutant in self.mutants])

    def change(self, number: int) -> WeightChange:
        recipe = self.recipe
        return change_of(self.weights, recipe.operator, self.mutants[number], recipe.exact)


def usual_rate(model: ModelInfo) -> float:
    """The paper's, for MNIST and for CIFAR-10."""
    return 0.05 if model.input_shape[0] == 1 else 0.005


def _pools(job: Job) -> CacheEntry:
    return CacheEntry(job, f"mutants-{job.inputs.model}-{job.inputs.data}")


def _rounds(job: Job, recipe: PoolRecipe) -> CacheEntry:
    """Its children are the screened rounds, each named for its first candidate."""
    name = f"{recipe.operator}-{recipe.rate!r}-{recipe.exact:d}-{recipe.seed}"
    name += f"-without-{keyed_seed(0, *recipe.left_out)}" if recipe.left_out else ""
    return _pools(job).child(_with_layers(name, recipe.layers))


def _with_layers(name: str, layers: Layers) -> str:
    return name if layers == "all" else f"{name}-{layers}"


def tally(job: Job, recipe: PoolRecipe) -> ScreeningTally:
    stored = [screened.array("outcomes") for screened in _rounds(job, recipe).children()]
    passed, seen, right = np.concatenate([np.empty((3, 0), np.int64), *stored], axis=1)
    kept, tried = passed.cumsum(), np.arange(1, len(passed) + 1)
    hopeless = clopper_pearson(kept, tried, 1e-3)[1] < 1 / ATTEMPTS_PER_MUTANT
    ends = (kept >= recipe.count) | (tried >= ATTEMPTS_PER_MUTANT * recipe.count) | hopeless
    end = ends.argmax() + 1 if ends.any() else len(passed)
    return ScreeningTally(passed[:end] > 0, seen[:end], right[:end], bool(ends.any()))


def seconds_per_mutant(job: Job, recipe: PoolRecipe) -> float:
    """The time to draw and screen candidates until one passes. The pool must hold some."""
    rounds = _rounds(job, recipe).children()
    passed = sum(int(screened.array("outcomes")[0].sum()) for screened in rounds)
    return sum(screened.meta(float) for screened in rounds) / passed


def _screening_images(job: Job, left_out: LeftOut) -> ImageSet:
    images = job.imported("calibration")
    return images.take(outside(images.source, left_out))


def model_right(job: Job, weights: FlatWeights, left_out: LeftOut = ()) -> Work[int]:
    """How many of the calibration images the model itself gets right."""
    images = _screening_images(job, left_out)
    counting = partial(
        count_right, weights, lambda rows: job.tensors(images.take(rows)), len(images)
    )
    question = ["right when screening", *left_out] if left_out else "right when calibrating"
    return (yield from job.shared(question, int, lambda: within(counting(), 0, 1)))


def fill(job: Job, weights: FlatWeights, recipe: PoolRecipe) -> Work[ScreeningTally]:
    """Screens candidates until the pool is full, or plainly will not be."""
    note, stored = "Screening mutants", StoredFeatures()
    while not (so_far := tally(job, recipe)).finished:
        kept, tried = so_far.kept, len(so_far.passed)
        expected = (recipe.count - kept) * (tried + 1) // (kept + 1)
        size = min(expected, _ROUND, int(_ROUND_VALUES / (recipe.rate * len(weights.original))))
        size = max(size, _SMALLEST_ROUND)
        end = min((kept + size * (kept + 1) / (tried + 1)) / recipe.count, 1)
        screening = _screen_round(job, weights, recipe, range(tried, tried + size), stored)
        screening = within(screening, kept / recipe.count, end, note)
        screened, seconds = yield from timed(screening, job.device)
        _rounds(job, recipe).child(f"{tried:09d}").store(seconds, screened)
        job.changed = True
    return so_far


def _screen_round(
    job: Job, weights: FlatWeights, recipe: PoolRecipe, candidates: range, stored: StoredFeatures
) -> Work[Columns]:
    images = _screening_images(job, recipe.left_out)
    need = needed((yield from within(model_right(job, weights, recipe.left_out), 0, 0)))
    mutants, changes = [], []
    for candidate in candidates:
        random = np.random.default_rng([recipe.seed % 2**64, 1, candidate])
        mutants.append(draw(weights, recipe.operator, recipe.rate, random))
        changes.append(change_of(weights, recipe.operator, mutants[-1], recipe.exact))
        yield Progress(0)
    order = np.random.default_rng([recipe.seed % 2**64, 2]).permutation(len(images))
    screening = screen(
        weights,
        changes,
        lambda rows: job.tensors(images.take(rows)),
        order,
        need,
        stored if weights.start else None,  # a whole network's values would fill the memory
    )
    outcomes = yield from within(screening, 0, 1)
    kept = [mutant for mutant, passed in zip(mutants, outcomes[0], strict=True) if passed]
    return {"outcomes": np.stack(outcomes), **(_packed(kept) if kept else {})}


def _packed(mutants: list[ModelMutant]) -> dict[str, np.ndarray]:
    arrays = {"sizes": np.array([(len(m.chosen), len(m.drawn)) for m in mutants])}
    for name in ("chosen", "drawn"):
        values = np.concatenate([getattr(mutant, name) for mutant in mutants])
        if values.dtype.kind == "i":
            values = values.astype(np.int16 if values.max() < 2**15 else np.int32)
        arrays[name] = values
    return arrays


def stored_pool(job: Job, weights: FlatWeights, recipe: PoolRecipe) -> MutantPool:
    mutants: list[ModelMutant] = []
    count = tally(job, recipe).kept
    for screened in _rounds(job, recipe).children():
        if len(mutants) < count and screened.array("outcomes")[0].any():
            ends = screened.array("sizes").cumsum(0)[:-1]
            chosen = np.split(screened.array("chosen"), ends[:, 0])
            mutants += map(ModelMutant, chosen, np.split(screened.array("drawn"), ends[:, 1]))
    return MutantPool(recipe, weights, mutants[:count])


def rescreened(job: Job, pool: MutantPool, left_out: LeftOut) -> Work[MutantPool]:
    """From the same candidates, those that pass on fewer images; `pool` itself if none do.

    Mutants seldom disagree about the very images that they had to get right.
    """
    recipe = replace(pool.recipe, left_out=left_out)
    made = yield from fill(job, pool.weights, recipe)
    return stored_pool(job, pool.weights, recipe) if made.kept else pool


def _share_passing(
    job: Job, weights: FlatWeights, recipe: PoolRecipe, stored: StoredFeatures
) -> Work[float]:
    screened = yield from _screen_round(job, weights, recipe, range(_CANDIDATES_PER_RATE), stored)
    return float(screened["outcomes"][0].mean())


def _boldest_rate(job: Job, weights: FlatWeights, recipe: PoolRecipe) -> Work[float]:
    """The highest at which most candidates pass. Mutants that are too meek never disagree."""
    (best, *higher), stored = _LAST_BLOCK_RATES, StoredFeatures()
    for rate in higher:
        trying = _share_passing(job, weights, replace(recipe, rate=rate), stored)
        if (yield from within(trying, 0, 0, "Choosing a rate")) < _ENOUGH_PASS:
            break
        best = rate
    return best


def suggest_rate(job: Job, weights: FlatWeights, recipe: PoolRecipe) -> Work[float | None]:
    """Halves the rate until a third of a few candidates pass, or else gives the best that it saw.

    None if no rate looks like filling a pool.
    """
    rate, shares, phases = recipe.rate, {}, Phases.equal(_MOST_HALVINGS)
    stored = StoredFeatures()
    for halving in range(_MOST_HALVINGS):
        rate = float(f"{rate / 2:.1g}")
        trying = _share_passing(job, weights, replace(recipe, rate=rate), stored)
        shares[rate] = yield from phases.run(halving, trying, "Looking for a better rate")
        if shares[rate] >= 1 / 3:
            break
    best = max(shares, key=lambda tried: shares[tried])
    return best if shares[best] >= 2 / ATTEMPTS_PER_MUTANT and best >= LOWEST_RATE else None


def _finished_recipes(job: Job) -> list[PoolRecipe]:
    recipes = _pools(job).child("recipes")
    return recipes.meta(list[PoolRecipe]) if recipes.exists else []


def mark_latest(job: Job, recipe: PoolRecipe) -> None:
    """Makes a full pool the project's latest."""
    if (known := _finished_recipes(job))[-1:] != [recipe]:
        earlier = [other for other in known if other != recipe]
        _pools(job).child("recipes").store([*earlier, recipe])


def advice(rate: float | None) -> str:
    return f"Try a rate of {rate:g}." if rate else "Try another operator: no lower rate helps."


def _last_block_count(weights: FlatWeights) -> int:
    """The paper's, or fewer where each mutant has much to run."""
    affordable = 10 * round(_AFFORDABLE_RUNS / max(mutant_share(weights), 1e-3) / 10)
    return min(max(affordable, _FEWEST), USUAL_COUNT)


@dataclass(frozen=True)
class PoolWish:
    """What has been asked of a pool. Whatever is None is left open."""

    operator: Operator | None = None
    rate: float | None = None
    count: int | None = None
    exact: bool = False
    layers: Layers = "all"

    def latest(self, job: Job) -> PoolRecipe | None:
        """The project's latest pool that fits it."""
        for known in reversed(_finished_recipes(job)):
            asked = (self.operator or known.operator, self.rate or known.rate)
            same = (known.exact, known.layers) == (self.exact, self.layers)
            if same and asked == (known.operator, known.rate):
                return replace(known, count=self.count or known.count)
        return None

    def weights(self, job: Job, recipe: PoolRecipe | None = None) -> FlatWeights:
        operator = recipe.operator if recipe else self.operator or "NAI"
        return mutable_weights(job.model, self.layers, operator, self.exact)

    def usual(self, job: Job, weights: FlatWeights) -> PoolRecipe:
        """What is left open is as in the paper."""
        operator, rate = self.operator or "NAI", self.rate or usual_rate(job.info)
        count = self.count or (USUAL_COUNT if self.layers == "all" else _last_block_count(weights))
        return PoolRecipe(operator, rate, count, self.exact, job.run.seed, self.layers)

    def fresh(self, job: Job, weights: FlatWeights) -> Work[PoolRecipe]:
        """As `usual`, but the paper has no rate for a last block, so one is found by trial."""
        recipe = self.usual(job, weights)
        if self.rate or self.layers == "all":
            return recipe
        question = ["last-block rate", recipe.operator, recipe.exact, recipe.seed]
        rate = yield from job.shared(question, float, partial(_boldest_rate, job, weights, recipe))
        return replace(recipe, rate=rate)


def project_pool(job: Job, wish: PoolWish) -> Work[MutantPool]:
    """Gives the pool, and builds it if need be. What was left open is changed if too few pass."""
    name = "-".join(map(str, ("pool", wish.operator, wish.rate, wish.count, wish.exact)))
    name = _with_layers(name, wish.layers)
    kept = job.kept_as(name, PoolRecipe)
    recipe = kept or wish.latest(job)
    weights = wish.weights(job, recipe)
    recipe = recipe or (yield from wish.fresh(job, weights))
    if not kept:
        job.keep(name, Record(recipe))  # a resumed run must not change to a later pool
    while (made := (yield from fill(job, weights, recipe))).kept < recipe.count:
        lower = yield from suggest_rate(job, weights, recipe)
        if lower and not wish.rate:
            recipe = replace(recipe, rate=lower)
        elif not wish.rate and not wish.operator and recipe.operator == "NAI":
            # Where neurons rest far below zero, inverting even one of them swamps the answer.
            gentler = PoolWish("GF", None, wish.count, wish.exact, wish.layers)
            weights = gentler.weights(job)
            recipe = yield from gentler.fresh(job, weights)
        else:
            raise UserError(
                f"Only {made.kept:,} of {len(made.passed):,} {recipe.operator} mutants at rate "
                f"{recipe.rate:g} keep 90% of the accuracy of {job.info.name}.",
                advice(lower),
            )
        job.keep(name, Record(recipe))
    mark_latest(job, recipe)
    return stored_pool(job, weights, recipe)
