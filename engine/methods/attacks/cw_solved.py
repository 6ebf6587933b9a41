"""Carlini and Wagner's objective, with the hinge's weight solved for and not searched.

Where |δ|² + c · hinge is least, δ is c/2 times the margin's gradient, clipped to the box. So δ is
kept at a multiple of a running mean of gradients, and each step takes the least multiple at which
the linearised model is fooled. A last few tries, without gradients, put it on the real boundary.
"""

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.threat_model import LEVELS, ThreatModel, per_image

_LEAST_MEMORY = 1.5  # the newest gradient's share of the mean is 1 / (this + the step's number)
_MOST_GROWTH = 1.5  # of the multiple in one step, since a flat spot asks for a leap
_SOLVING_BISECTIONS = 10
_LAST_TRIES, _MOST_TRIES, _FIRST_STRIDE = 4, 12, 0.04
_L2 = ThreatModel("l2", None)


def solved_search(judge: Judge, steps: int, confidence: float, smallest: bool) -> Steps[None]:
    rows = judge.seeds
    clean = images = judge.clean[rows]
    direction, length = torch.zeros_like(clean), clean.new_zeros(len(rows))
    for step in range(steps):
        leaf, logits = forward_with_grad(judge, images)
        margin = judge.margin(logits, rows)
        gradient = attack_gradient(judge, rows, margin, leaf)
        shortfall = confidence - margin.detach()
        nearer = (shortfall < 0) & (_L2.length(images - clean) < judge.nearest(rows))
        judge.submit(rows[nearer], images[nearer])
        share = 1 / (_LEAST_MEMORY + step) if step else 1
        direction = _L2.steepest(direction.lerp(_L2.steepest(gradient), share))
        needed = shortfall + _dot(gradient, images - clean)
        most = length * _MOST_GROWTH if step else _first_reach(judge, gradient, shortfall)
        length = _solved(judge, clean, direction, gradient, needed, most)
        images = _moved(judge, clean, direction, length)
        if not smallest:
            left = judge.nearest(rows).isinf()
            state = (rows, clean, images, direction, length)
            rows, clean, images, direction, length = (part[left] for part in state)
            if not len(rows):
                return
        yield (step + 1) / (steps + _LAST_TRIES / 2)
    yield from _onto_boundary(judge, rows, direction, length, confidence)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2, 3))


def _moved(judge: Judge, clean: Tensor, direction: Tensor, length: Tensor) -> Tensor:
    images = (clean + direction * per_image(length)).clamp_(0, 1)
    return (images * LEVELS).round_() / LEVELS if judge.threat_model.quantize else images


def _first_reach(judge: Judge, gradient: Tensor, shortfall: Tensor) -> Tensor:
    """Room for what clipping loses, and for the values that rounding leaves where they were."""
    linear = shortfall / _L2.length(gradient).clamp_min(1e-12)
    one_level = 1 / LEVELS / _L2.steepest(gradient).abs().amax((1, 2, 3)).clamp_min(1e-12)
    return (4 * linear + one_level).clamp_max(0.1 * _L2.widest(gradient))


def _solved(
    judge: Judge, clean: Tensor, direction: Tensor, gradient: Tensor, needed: Tensor, most: Tensor
) -> Tensor:
    """The least length, up to `most`, that gains `needed` by the gradient's account."""
    low, high = torch.zeros_like(most), most
    for _ in range(_SOLVING_BISECTIONS):
        middle = (low + high) / 2
        enough = _dot(gradient, _moved(judge, clean, direction, middle) - clean) > needed
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    return high


def _onto_boundary(
    judge: Judge, rows: Tensor, direction: Tensor, length: Tensor, confidence: float
) -> Steps[None]:
    """Strides that double bracket the boundary, and bisection closes in on it."""
    failed, worked = torch.zeros_like(length), torch.full_like(length, torch.inf)
    for done in range(_MOST_TRIES):
        images = _moved(judge, judge.clean[rows], direction, length)
        won = (
            judge.submit(rows, images) if not confidence else _won(judge, rows, images, confidence)
        )
        failed, worked = torch.where(won, failed, length), torch.where(won, length, worked)
        stride = 1 + _FIRST_STRIDE * 2**done
        length = torch.where(failed > 0, (failed + worked) / 2, worked / stride)
        length = torch.where(worked.isinf(), failed * stride, length)
        if done + 1 >= _LAST_TRIES:
            state, left = (rows, direction, length, failed, worked), worked.isinf()
            rows, direction, length, failed, worked = (part[left] for part in state)
        yield None
        if not len(rows):
            return


def _won(judge: Judge, rows: Tensor, images: Tensor, confidence: float) -> Tensor:
    won = judge.margin(judge.answers(images)[0], rows) > confidence
    won[won.clone()] = judge.submit(rows[won], images[won])
    return won
