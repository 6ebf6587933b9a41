"""The rows of the defence matrix. Each is scored on any image, and under an adaptive attack."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor

from fissure.engine.core.progress import Phases, Steps, Work, holding_at
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import child, run_child
from fissure.engine.jobs.context import Batch, Findings, Job
from fissure.engine.methods.attacks.base import STAGE as ATTACKED
from fissure.engine.methods.attacks.ensemble.schedule import Effort
from fissure.engine.methods.attacks.gradient_masking.detect import typical_images
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.detection.adaptive_attack import evade, flags_on
from fissure.engine.methods.detection.base import AdaptiveParams
from fissure.engine.methods.detection.cross_validation import CrossValidated
from fissure.engine.methods.detection.evaluation import ADAPTIVE
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.parts import is_costly
from fissure.engine.results.columns import declare_column
from fissure.engine.workflows.defence_matrix.columns import seed_inputs

UNDEFENDED = "none"

declare_column("knowing", "Knowing attacker", "Whether it was made by one who knows the defence.")


class MatrixRow(Struct, frozen=True):
    key: str
    title: str
    kind: Literal["detector", "model"]
    model: str | None = None

    @property
    def missed(self) -> str:
        """The column that says where this defence failed."""
        return f"missed_{self.key.replace('-', '_')}"

    @property
    def adaptive_stage(self) -> str:
        return f"knowing-{self.key}"


@dataclass(frozen=True)
class ScoredDefence(ABC):
    """A defence that is fitted or trained, and ready to fill its row."""

    job: Job
    params: AdaptiveParams
    row: MatrixRow

    @abstractmethod
    def misses(self, batch: Batch, right: Tensor) -> Steps[Tensor]:
        """The images that it handles wrongly. `right` says where the undefended model is right."""

    @abstractmethod
    def _attack(self) -> Work[ImageSet]:
        """The adaptive attack's best attempt on each seed, with an attack's columns."""

    @abstractmethod
    def _evades(self, batch: Batch) -> Steps[Tensor]: ...

    def run_adaptive_attack(self) -> Work[None]:
        def find_misses(batch: Batch) -> Steps[Findings]:
            missed = yield from self._evades(batch)
            return {self.row.missed: missed, "knowing": torch.ones_like(missed)}

        phases = Phases({"attack": 19, "score": 1})
        attacked = yield from phases.run("attack", self._attack())
        name = f"{ADAPTIVE}: {self.row.title}"
        victim = self.job.on_model(self.row.model) if self.row.model else self.job
        testing = victim.per_image(self.row.adaptive_stage, attacked, find_misses, name=name)
        yield from phases.run("score", testing)

    def _column(self, batch: Batch, name: str) -> Tensor:
        return torch.from_numpy(batch.columns[name].copy()).to(batch.images.device)


@dataclass(frozen=True)
class ScoredModel(ScoredDefence):
    """A model handles an image when it answers the true class."""

    model: Classifier
    effort: Effort

    def misses(self, batch: Batch, right: Tensor) -> Steps[Tensor]:
        answers = []
        for images in batch.images.split(self.model.batch_size):
            yield None
            answers.append(self.model.logits(images).argmax(1))
        return torch.cat(answers) != batch.labels

    def _attack(self) -> Work[ImageSet]:
        params = self.params
        settings = {"epsilon": params.epsilon, "quantize": params.quantize, "effort": self.effort}
        inputs = seed_inputs(self.job, params.knowing_images or 0, self.row.model)
        done = yield from run_child(
            self.job, self.row.adaptive_stage, "worst-case", settings, inputs
        )
        attacked = done.stage(ATTACKED)
        assert attacked
        return attacked

    def _evades(self, batch: Batch) -> Steps[Tensor]:
        yield None
        return ~self._column(batch, "robust")


@dataclass(frozen=True)
class ScoredDetector(ScoredDefence):
    """A detector handles an image when it flags it if, and only if, the model is wrong."""

    validated: CrossValidated

    def misses(self, batch: Batch, right: Tensor) -> Steps[Tensor]:
        return (yield from self._flags(batch)) == right

    def _flags(self, batch: Batch) -> Steps[Tensor]:
        # Its own stream, so that its verdicts do not depend on which other defences were chosen.
        own = replace(batch, draws=batch.draws.apart(self.row.key))
        found = yield from holding_at(None, self.validated.examine(own))
        return flags_on(batch.images.device, found)

    def _attack(self) -> Work[ImageSet]:
        job, pgd = self.job, child(self.job, "pgd")
        confident = pgd.stage(ATTACKED) if pgd else None
        assert confident
        confident = confident.head(self.params.knowing_images)
        originals = job.imported(None)
        typical = typical_images(job, originals.take(confident.source))
        return job.per_image(
            f"attack-{self.row.key}",
            replace(confident, columns=confident.columns | {"source": confident.source}),
            partial(self._evade, originals, typical),
            shard_size=max(job.model.pool_unit // 4, 1),
        )

    @torch.enable_grad()  # whatever the caller has set; it holds only between two yields
    def _evade(
        self, originals: ImageSet, typical: Tensor | None, confident: Batch
    ) -> Steps[Findings]:
        """The adaptive attack first tries confident PGD, and works on what the detector catches."""
        clean = self.job.tensors(originals.take(confident.columns["source"]))[0]
        model, threat_model = self.job.model, self.params.threat_model
        judge = Judge(model, clean, confident.labels, threat_model, None, confident.draws, typical)
        through = yield from self._evades(confident)
        judge.submit(through.nonzero()[:, 0], confident.images[through])
        judge.seeds = judge.seeds[~through[judge.seeds]]
        assert self.params.knowing_steps
        if len(judge.seeds) and judge.threat_model.epsilon > 0:
            steps, retire = self.params.knowing_steps, is_costly(self.job.model)
            yield from evade(judge, self.validated.detector, steps, retire=retire)
        return judge.findings()

    def _evades(self, batch: Batch) -> Steps[Tensor]:
        return self._column(batch, "success") & ~(yield from self._flags(batch))
