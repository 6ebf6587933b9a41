"""Evaluates a new model beside its original: clean accuracy, transfer, and a fresh attack."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Annotated, ClassVar, Self

import numpy as np
from msgspec.structs import asdict

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import to_json
from fissure.engine.data.imageset import ImageSet, groups_of
from fissure.engine.data.info import SMALLEST_SPLIT, Role
from fissure.engine.data.shapes import is_large
from fissure.engine.jobs.children import RunView, child, run_child, run_shared_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import About, Params
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.accuracy import STAGE as SCORED
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.attacks.base import QuantizeKey
from fissure.engine.methods.attacks.ensemble.schedule import Effort
from fissure.engine.methods.attacks.epsilon import check_epsilon, epsilon_field, usual_epsilon
from fissure.engine.methods.attacks.report import AttackSummary, robust_accuracy
from fissure.engine.methods.attacks.threat_model import Norm, ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.parts import affordable_count, is_costly
from fissure.engine.results.stats import Rate

ORIGINAL, NEW = "original", "new"
_ATTACKED, _ATTACKED_IF_LARGE = 1000, 250
_FEWEST_ATTACKED = 16
_REPLAYED_STEPS_IF_COSTLY = 10  # of PGD, as in RobOT's paper

Attacks = Mapping[str, Mapping[str, object]]  # a method's name -> its settings


@dataclass(frozen=True, kw_only=True)
class ModelEvaluationParams(Params):
    attacked_on_resnet18: ClassVar[int] = 48

    epsilon: Annotated[
        float | None, epsilon_field(auto="Auto is the usual budget for such images.")
    ] = None
    norm: Annotated[
        Norm,
        About("Norm", "linf limits each pixel's change; l2 the whole change.", advanced=True),
    ] = "linf"
    quantize: QuantizeKey = True
    effort: Annotated[
        Effort,
        About("Attack effort", "Of the fresh worst-case attack on each model.", advanced=True),
    ] = "standard"
    attacked: Annotated[
        int | None,
        About(
            "Images attacked",
            "How many evaluation images the attacks take. Auto is 1,000, or 250 large ones, and "
            "fewer for a costly model. More give a narrower interval.",
            low=1,
            advanced=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon, self.norm)

    @property
    def threat_model(self) -> ThreatModel:
        return ThreatModel(self.norm, self.epsilon, self.quantize)

    def sized(self, model: Classifier) -> Self:
        if self.attacked or not is_costly(model):
            return self
        most = _usual_attacked(model.info)
        count = affordable_count(model, self.attacked_on_resnet18, _FEWEST_ATTACKED, most)
        return replace(self, attacked=count)

    def settled(self, model: ModelInfo) -> Self:
        return replace(
            self,
            epsilon=usual_epsilon(model, self.norm) if self.epsilon is None else self.epsilon,
            attacked=self.attacked or _usual_attacked(model),
        )


def _usual_attacked(model: ModelInfo) -> int:
    return _ATTACKED_IF_LARGE if is_large(max(model.input_shape[1:])) else _ATTACKED


@dataclass(frozen=True)
class ModelScores:
    """Each is None until it has been measured in full."""

    clean: Rate | None
    transfer: Rate | None  # None too if no attack fooled the original model
    fresh: Rate | None


@dataclass(frozen=True)
class ModelEvaluation:
    """Measures any number of models, each under its own name, by child runs of `job`.

    The fixed set and the original model's figures are made once, and serve them all.
    """

    job: Job
    params: ModelEvaluationParams
    role: Role = "evaluation"  # "calibration" for figures that decide something
    attacks: Attacks | None = None  # that make the fixed set; FGSM and PGD by default

    @property
    def fixed_attacks(self) -> Attacks:
        return self.attacks or {"fgsm": self._keys, "pgd": self._keys | {"retire": False}}

    @property
    def _keys(self) -> dict[str, object]:
        return {key: getattr(self.params, key) for key in ("epsilon", "norm", "quantize")}

    def measure(self, model: str, name: str = NEW, *, fresh: bool = True) -> Work[ModelScores]:
        """Evaluates the model with that id, and the original too unless that has been done."""
        phases = Phases({"original": 25, "score": 5, "attack": 70})
        yield from phases.run("original", self.measure_original())
        yield from phases.run("score", self._score(model, name), "Scoring the new model")
        if fresh:
            attacking = self._attack(model, name)
            yield from phases.run("attack", attacking, "Attacking the new model afresh")
        return self.scores(name)

    def measure_original(self) -> Work[ModelScores]:
        original = self.job.inputs.model
        assert original
        phases = Phases({"fixed": 5, "score": 1, "attack": 4})
        yield from phases.run("fixed", self.make_fixed_set(), "Making the fixed set")
        yield from phases.run("score", self._score(original, ORIGINAL), "Scoring the original")
        yield from phases.run("attack", self._attack(original, ORIGINAL), "Attacking the original")
        return self.scores(ORIGINAL)

    def score_original(self) -> Work[RunView]:
        """Only its clean accuracy, which is soon known. `measure` does not repeat it."""
        inputs = self._inputs(self.job.inputs.model, None)
        return self._run(f"{ORIGINAL}-clean", "accuracy", {}, inputs)

    def make_fixed_set(self) -> Work[dict[str, SetRef]]:
        """The cases that fooled the original model, by attack."""
        cases, attacks = {}, self.fixed_attacks
        inputs = self._attacked(self.job.inputs.model)
        for number, (method, settings) in enumerate(attacks.items()):
            if method == "pgd" and is_costly(self.job.model):
                settings = {"steps": _REPLAYED_STEPS_IF_COSTLY, **settings}
            making = self._run(f"fixed-{method}", method, settings, inputs)
            made = yield from Phases.equal(len(attacks)).run(number, making)
            images = made.stage(ATTACKED)
            assert images
            if rows := tuple(np.flatnonzero(new_errors(images)).tolist()):
                cases[method] = SetRef(made.stage_ref(ATTACKED).key, rows)
        return cases

    def _score(self, model: str, name: str) -> Work[None]:
        yield from self._run(f"{name}-clean", "accuracy", {}, self._inputs(model, None))
        for method, cases in (yield from self.make_fixed_set()).items():
            inputs = Inputs(model=model, data=self.job.inputs.data, sets=(cases,))
            yield from self._run(f"{name}-transfer-{method}", "accuracy", {}, inputs)

    def _attack(self, model: str, name: str) -> Work[RunView]:
        settings = self._keys | {"effort": self.params.effort}
        return self._run(f"{name}-fresh", "worst-case", settings, self._attacked(model))

    def _inputs(self, model: str | None, most: int | None) -> Inputs:
        given, available = self.job.inputs, len(self.job.data.rows(self.role))
        if self.role == "training":
            count = min(len(self.job.imported("training")), most or SMALLEST_SPLIT)
            return Inputs(
                model=model,
                data=given.data,
                train_data=given.train_data,
                limit=count,
                seeds=self.role,
            )
        if self.role != "evaluation":
            count = min(available, most or available)
            return Inputs(model=model, data=given.data, limit=count, seeds=self.role)
        count = min(filter(None, (available, given.limit, most)))
        return Inputs(
            model=model,
            data=given.data,
            limit=count,
            rows=given.rows,
            shuffle=given.shuffle if count < available else None,
        )

    def _attacked(self, model: str | None) -> Inputs:
        return self._inputs(model, self.params.attacked)

    def _run(
        self, part: str, method: str, settings: Mapping[str, object], inputs: Inputs
    ) -> Work[RunView]:
        """Runs a child. Siblings, such as a plan's retrainings, share those on their original."""
        job, name = self.job, f"{self.role}-{part}"
        if not job.run.parent or inputs.model != job.inputs.model:
            return (yield from run_child(job, name, method, settings, inputs))
        question = to_json([method, dict(settings), _as_asked(inputs), job.run.seed])
        key = f"proof-{sha256(question).hexdigest()[:16]}"
        return (yield from run_shared_child(job, name, method, settings, inputs, key=key))

    def _finished(self, part: str) -> RunView | None:
        begun = child(self.job, f"{self.role}-{part}")
        return begun if begun and begun.complete else None

    def clean_run(self, name: str) -> RunView | None:
        return self._finished(f"{name}-clean")

    def fresh_run(self, name: str) -> RunView | None:
        return self._finished(f"{name}-fresh")

    def unresolved(self, name: str) -> tuple[str, ...]:
        """Why the figure of the fresh attack on that model may be far too high."""
        fresh = self.fresh_run(name)
        return fresh.summary(AttackSummary).unresolved if fresh else ()

    def transfer_runs(self, name: str) -> dict[str, RunView]:
        """The runs by attack; none until every attack that fooled the original has been scored."""
        runs = {}
        for method in self.fixed_attacks:
            made = self._finished(f"fixed-{method}")
            if scored := self._finished(f"{name}-transfer-{method}"):
                runs[method] = scored
            elif not made or not (cases := made.stage(ATTACKED)) or new_errors(cases).any():
                return {}
        return runs

    def scores(self, name: str = NEW) -> ModelScores:
        """Reads the scores as far as they are stored. It runs no model."""
        clean, fresh = self.clean_run(name), self.fresh_run(name)
        attacked = fresh.stage(ATTACKED) if fresh else None
        return ModelScores(
            accuracy_in(clean) if clean else None,
            accuracy_in(*runs.values()) if (runs := self.transfer_runs(name)) else None,
            robust_accuracy(attacked) if attacked else None,
        )


def _as_asked(inputs: Inputs) -> dict[str, object]:
    """Leaves out the later fields that are unset, so that older runs find their siblings' work."""
    later = Inputs.__struct_fields__[Inputs.__struct_fields__.index("rows") :]
    return {k: v for k, v in asdict(inputs).items() if v is not None or k not in later}


def new_errors(images: ImageSet) -> np.ndarray:
    """The rows that a generator broke: its source was answered rightly, and it is not."""
    return images["success"].astype(bool) & (images["clean_prediction"] == images.labels)


def accuracy_in(*runs: RunView) -> Rate:
    """The accuracy over the images of finished `accuracy` runs."""
    sets = [images for run in runs if (images := run.stage(SCORED))]
    return Rate.of(np.concatenate([images["correct"] for images in sets]), groups_of(sets))
