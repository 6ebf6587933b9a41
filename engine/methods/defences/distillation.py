"""In defensive distillation, a student learns a teacher's probabilities at a high temperature.

Papernot, McDaniel, Wu, Jha and Swami, "Distillation as a Defense to Adversarial Perturbations
against Deep Neural Networks" (2016, arXiv:1511.04508).

Both losses are on softmax(z/τ). While they learn, the networks compute z/τ itself, and τ is
multiplied into the student at the end. The objective is the paper's, but no epochs are spent on
growing the weights τ times larger.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.core.progress import Phases, Work
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes
from fissure.engine.jobs.params import About
from fissure.engine.methods.defences.base import defend, register_defence
from fissure.engine.methods.defences.training_base import (
    TRAINING_SHARE,
    TrainedDefenceParams,
    describe_trained_defence,
    initial_model,
    train_with,
)
from fissure.engine.methods.training.checkpoints import drop_checkpoint
from fissure.engine.methods.training.history import TrainingHistory
from fissure.engine.methods.training.lineage import model_made, train_and_store
from fissure.engine.methods.training.trainer import TrainingBatch, cross_entropy
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import GraphBuilder, Node
from fissure.engine.results.blocks import Note, Result

TEACHER, STUDENT = "distillation-teacher", "distillation-student"


@dataclass(frozen=True, kw_only=True)
class DistillationParams(TrainedDefenceParams):
    temperature: Annotated[
        float,
        About(
            "Temperature τ",
            "The new model's scores come out this many times larger, so it is sure of everything.",
            low=1,
            high=10_000,
        ),
    ] = 100

    trainings: ClassVar[int] = 2


def soft_label_loss(teacher: Classifier, student: Classifier, batch: TrainingBatch) -> Tensor:
    """The teacher labels each batch as it comes, so the labels fit any augmentation."""
    return F.cross_entropy(student(batch.images), teacher.logits(batch.images).softmax(1))


def sharpened(nodes: list[Node], temperature: float) -> list[Node]:
    """The graph with its logits multiplied. Its shape stays the same if it ends in weights."""
    last = nodes[-1]
    if last.op in ("Linear", "Conv2d"):
        tensors = {name: temperature * tensor for name, tensor in last.tensors.items()}
        return [*nodes[:-1], replace(last, tensors=tensors)]
    graph = GraphBuilder()
    graph.nodes += nodes
    factor = graph.constant(torch.tensor(float(temperature), device="cpu"))
    return graph.finish(graph.add("Binary", len(nodes), factor, function="mul"))


def make(job: Job, params: DistillationParams) -> Work[str]:
    teacher = initial_model(job, params, "teacher")
    student = initial_model(job, params, "distilled")

    def train_student() -> Work[TrainingHistory]:
        history = yield from train_with(
            job, params, student, partial(soft_label_loss, teacher), STUDENT
        )
        nodes = sharpened(student.graph.nodes(), params.temperature)
        student.network = student.with_nodes(nodes).network
        return history

    phases = Phases({TEACHER: 45, STUDENT: 55})
    if not model_made(job, STUDENT):
        yield from phases.run(TEACHER, train_with(job, params, teacher, cross_entropy, TEACHER))
    made = yield from phases.run(STUDENT, train_and_store(job, student, train_student, STUDENT))
    drop_checkpoint(job, TEACHER)
    return made


def describe(job: Job, params: DistillationParams) -> Result:
    text = (
        f"The distilled model's scores are {params.temperature:g} times larger, which leaves the "
        "usual attack loss without a slope and once made this defence look strong. The attacks "
        "here use losses that ignore the scale."
    )
    return describe_trained_defence(
        job, params, {STUDENT: ": student", TEACHER: ": teacher"}, Note(text)
    )


register_defence(
    Method(
        name="distillation",
        title="Distillation",
        step=Step.HARDEN,
        about="Trains a teacher, then a student on the teacher's probabilities. It undoes many old "
        "attacks; a fresh attack shows whether it is any harder to fool.",
        params=DistillationParams,
        sized=DistillationParams.sized,
        work=partial(defend, making_share=TRAINING_SHARE),
        describe=describe,
        takes=(Takes.MODEL, Takes.EVALUATION, Takes.TRAINING),
        needs=("training",),
        paper='Papernot, McDaniel, Wu, Jha and Swami, "Distillation as a Defense to Adversarial '
        'Perturbations against Deep Neural Networks"',
        usual_limit=None,
        rank=70,
    ),
    make,
)
