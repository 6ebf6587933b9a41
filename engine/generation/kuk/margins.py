"""Smooth stand-ins for PCS and VRO, in logits, where gradients do not vanish."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.generation.kuk.targets import Targets
from fissure.engine.uncertainty.metrics import HIGH_PCS, LOW_PCS

_LOW_SHARE = 0.5  # of the largest margin that is a low PCS: the middle of the window
_HIGH_ROOM = 0.5  # logits above the least margin that is a high PCS
_SOFT, _WIDTH = 0.3, 1.0


def _split(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    index = wanted[:, None].expand(*logits.shape[:-1], 1)
    return logits.gather(-1, index)[..., 0], logits.scatter(-1, index, torch.finfo().min / 1e9)


def margin_of(logits: Tensor, wanted: Tensor) -> Tensor:
    own, others = _split(logits, wanted)
    return own - others.amax(-1)


def margin_at(pcs: Tensor, logits: Tensor, wanted: Tensor) -> Tensor:
    """The margin at which the wanted class would have that PCS, were the others to stay put."""
    others = _split(logits, wanted)[1]
    rivals = (others.logsumexp(-1) - others.amax(-1)).exp()  # 1, if the runner-up stands alone
    return ((1 + pcs * rivals) / (1 - pcs)).log()


def margin_error(targets: Targets, logits: Tensor, wanted: Tensor) -> Tensor:
    """How far the plain margin is above the one that the pattern calls for."""
    confident = targets.seeks("HH", "HL")[:, 0]
    limit = margin_at(torch.where(confident, HIGH_PCS, LOW_PCS), logits.detach(), wanted)
    goal = torch.where(confident, limit + _HIGH_ROOM, limit * _LOW_SHARE)
    error = margin_of(logits, wanted) - goal
    return torch.where(targets.seeks("HL")[:, 0], error.clamp_max(0), error)


def wavering_margin(sampled: Tensor, wanted: Tensor) -> Tensor:
    """The mean margin of the passes, weighted towards those whose vote is nearest to changing.

    Its gradient has the direction of a smoothed vote count's, but keeps its size when all agree.
    """
    own, others = _split(sampled, wanted)
    spread = (own - others.amax(-1)).detach().std(0).clamp_min(1e-3)
    softness = _SOFT * spread
    margins = own - (others / softness[:, None]).logsumexp(-1) * softness
    nearness = margins.detach() / (_WIDTH * spread)
    weights = (F.logsigmoid(nearness) + F.logsigmoid(-nearness)).softmax(0)
    return (weights * margins).sum(0)
