"""Smooth stand-ins for PCS and VRO, in logits, where gradients do not vanish."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fissure.engine.methods.generation.kuk.targets import Targets
from fissure.engine.methods.uncertainty.metrics import HIGH_PCS, LOW_PCS

# Of the largest margin that is a low PCS. A wide margin steadies the vote; a narrow one tips it.
_LL_SHARE, _LH_SHARE = 0.7, 0.4
_HIGH_ROOM = 0.5  # logits above the least margin that is a high PCS
_SOFTNESS = 0.3  # of the maximum over the rival classes, in deviations of the margin
_SPREAD_WEIGHT = 0.5
_ABSENT = -1e9  # not infinite, since it gets multiplied by zero in a gradient


def _split(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    index = wanted[:, None].expand(*logits.shape[:-1], 1)
    return logits.gather(-1, index)[..., 0], logits.scatter(-1, index, _ABSENT)


def margin_at(pcs: Tensor, others: Tensor) -> Tensor:
    """The lead over the best of the `others` (logits) at which a class has that PCS."""
    rivals = (others.logsumexp(-1) - others.amax(-1)).exp()  # 1, if the runner-up stands alone
    return ((1 + pcs * rivals) / (1 - pcs)).log()


def margin_error(targets: Targets, logits: Tensor, wanted: Tensor) -> Tensor:
    """How far the wanted class's lead, with dropout off, is above what its pattern calls for."""
    own, others = _split(logits, wanted)
    confident = targets.seeks("HH", "HL")[:, 0]
    limit = margin_at(torch.where(confident, HIGH_PCS, LOW_PCS), others)
    share = torch.where(targets.seeks("LL")[:, 0], _LL_SHARE, _LH_SHARE)
    error = own - others.amax(-1) - torch.where(confident, limit + _HIGH_ROOM, limit * share)
    return torch.where(targets.seeks("HL")[:, 0], error.clamp_max(0), error)


def steadiness(sampled: Tensor, wanted: Tensor) -> Tensor:
    """Rises as the passes come to agree on the wanted class. `sampled` is (passes, rows, classes).

    The first term has the gradient of a smoothed count of votes, scaled so as to keep its size
    when all agree. The second is what is left to work on where dropout only adds noise, as it
    does in the last layers.
    """
    own, others = _split(sampled, wanted)
    spread = ((own - others.amax(-1)).var(0) + 1e-6).sqrt()
    unit = spread.detach()
    softness = _SOFTNESS * unit
    margins = own - (others / softness[:, None]).logsumexp(-1) * softness
    scores = margins.detach() / unit
    wavering = (F.logsigmoid(scores) + F.logsigmoid(-scores)).softmax(0)
    return (wavering * margins).sum(0) - _SPREAD_WEIGHT * spread


def smooth_vro(sampled: Tensor, wanted: Tensor) -> Tensor:
    """The share of dissenting passes, if the margins were normal. It has no ties."""
    own, others = _split(sampled, wanted)
    margins = own - others.amax(-1)
    score = (margins.mean(0) / (margins.std(0, correction=0) + 1e-6)).nan_to_num(0)
    return (1 - (score / math.sqrt(2)).erf()) / 2
