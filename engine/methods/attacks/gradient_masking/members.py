"""The members of a vote: class scores inside a model, which can be attacked in its place.

They are found by watching torch's operators, so the form of the model does not matter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fissure.engine.importers.pytorch.tracing.recorder import tensors_in
from fissure.engine.methods.attacks.gradient_masking.bpda import BpdaNetwork, graph_of
from fissure.engine.models.classifier import Classifier, as_logits

_LEAST_AGREEMENT = 0.5  # with the model's answers
_SAME_SCORES = 0.05  # a relative difference, scale apart, below which a member is the output
_MOST_ALONE = 5  # members that are also attacked one by one
_SPREAD = 4.0  # of each member's scores, once their own scale is taken out


def member_views(model: Classifier, images: Tensor, *, with_output: bool) -> list[Classifier]:
    """Classifiers whose scores are the members': all of them together, and then each alone.

    Scores that are all but the model's output count only `with_output`.
    """
    network = BpdaNetwork.of(model, images) or model.network
    prepared = model.prepare(images[: model.nominal_batch])
    try:
        output, scores = _inner_scores(network, prepared, model.info.classes)
    except Exception:
        if graph_of(model):
            raise
        return []  # a program that cannot be watched can still be attacked whole
    output, spreads = F.normalize(_centred(output).flatten(), dim=0).view_as(output), {}
    for place, member in enumerate(map(_centred, scores)):
        agreement = (member.argmax(1) == output.argmax(1)).float().mean()
        differs = with_output or (member / member.norm() - output).norm() > _SAME_SCORES
        if agreement >= _LEAST_AGREEMENT and differs and (spread := float(member.std())) > 0:
            spreads[place] = spread
    alone = [{place: spread} for place, spread in spreads.items()]
    groups = [spreads, *alone[:_MOST_ALONE]] if len(spreads) > 1 else alone
    classes = model.info.classes
    return [model.with_network(_Members(network, classes, len(scores), group)) for group in groups]


class _Members(nn.Module):
    """A soft vote of some members. `spreads` holds the scale of each, by its place in a pass."""

    def __init__(
        self, network: nn.Module, classes: int, count: int, spreads: dict[int, float]
    ) -> None:
        super().__init__()
        self.network = network
        self.classes = classes
        self.count = count
        self.spreads = spreads

    def forward(self, x: Tensor) -> Tensor:
        output, scores = _inner_scores(self.network, x, self.classes)
        if len(scores) != self.count:  # a program took another branch for these images
            return output
        votes = [scores[place] * (_SPREAD / spread) for place, spread in self.spreads.items()]
        return torch.stack(votes).log_softmax(2).logsumexp(0)


def _centred(scores: Tensor) -> Tensor:
    scores = scores.detach().nan_to_num(0, 0, 0)
    return scores - scores.mean(1, keepdim=True)


def _inner_scores(network: nn.Module, x: Tensor, classes: int) -> tuple[Tensor, list[Tensor]]:
    """The network's logits, and the class scores with a gradient that it made on the way."""
    with torch.enable_grad():
        x = x if x.requires_grad else x.detach().requires_grad_()
        with torch.jit.optimized_execution(False), _ScoreRecorder(x, classes) as recorder:
            output = network(x)
        return as_logits(output), [
            as_logits(made) for made in recorder.scores if made.requires_grad
        ]


class _ScoreRecorder(TorchDispatchMode):
    """Notes each tensor that has a score for every class, unless it is made from another such."""

    def __init__(self, images: Tensor, classes: int) -> None:
        super().__init__()
        self.scores: list[Tensor] = []
        self._images = images
        self._widths: Sequence[int] = (1, 2) if classes == 2 else (classes,)
        self._derived: dict[int, Tensor] = {}  # by id, which is unique only while a tensor lives

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, count = list(tensors_in(args)), len(self._images)
        derived = any(id(given) in self._derived for given in inputs)
        for made in tensors_in(result):
            rows = made.shape[:1] == (count,) and made.numel() // count in self._widths
            if rows and not derived and any(given.requires_grad for given in inputs):
                self.scores.append(made)
                self._derived[id(made)] = made
            elif derived and made.numel() < self._images.numel():
                self._derived[id(made)] = made
        return result
