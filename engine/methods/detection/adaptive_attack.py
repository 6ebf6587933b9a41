"""The adaptive attack knows the detector, and seeks a wrong answer that it does not flag. The
window, the `knowing_*` keys and the stored names call it the knowing attacker.

It is PGD that steers by the directions of two gradients, one to fool the model and one to calm the
detector, and not by their sizes. So no weight has to be tuned for each detector.
"""

import math

import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.masks import copy_where
from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.jobs.context import Batch, Findings
from fissure.engine.methods.attacks.gradients import attack_gradient, forward_with_grad, log_odds
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.threat_model import ThreatModel, per_image
from fissure.engine.methods.detection.base import Detector
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import log_odds_loss
from fissure.engine.results.columns import Columns

# One round for each: how hard it goes on pushing an answer that is wrong already. Some detectors
# are fooled by great confidence, and others notice just that.
_PUSHES = (1.0, 0.3, 0.0)
# Those rounds all tend to the same wrong class, which may be one that the detector sees through.
# So further rounds aim at one class after another, on the images that are still stopped.
_AIMED_PUSH, _MOST_TARGETS, _ROUND_STEPS = 0.3, 9, 40
_MOMENTUM = 0.75  # which also averages over a detector's randomness
_STEPS_BETWEEN_LOOKS = 4
_FIRST_STEP_SIZE, _LAST_STEP_SIZE = 0.35, 0.02  # of ε


@torch.enable_grad()  # whatever the caller has set; it holds only between two yields
def adaptive_attack(
    model: Classifier,
    detector: Detector,
    threat_model: ThreatModel,
    steps: int,
    batch: Batch,
    *,
    retire: bool = False,
    typical: Tensor | None = None,
) -> Steps[Findings]:
    """Attacks a batch, and gives an attack's usual columns.

    Examine the images afresh to score them: where the detector has randomness, those that were
    chosen are the lucky ones.
    """
    judge = Judge(
        model, batch.images, batch.labels, threat_model, draws=batch.draws, typical=typical
    )
    if len(judge.seeds) and threat_model.epsilon > 0:
        yield from evade(judge, detector, steps, retire=retire)
    return judge.findings()


def evade(judge: Judge, detector: Detector, steps: int, *, retire: bool = False) -> Steps[None]:
    """Leaves with the judge, for each seed, the success that the detector scores lowest.

    With `retire`, an image that has got through is left alone from the first round on, and one
    leaves a round once the detector has passed it twice running.
    """
    rounds = max(steps // _ROUND_STEPS, len(_PUSHES))
    lowest = judge.clean.new_full((len(judge.clean),), torch.inf).cpu().double()
    through = torch.zeros_like(judge.labels, dtype=torch.bool)
    for number in range(rounds):
        aimed = number >= len(_PUSHES)
        rows = judge.seeds[~through[judge.seeds]] if aimed or retire else judge.seeds
        if not len(rows):
            break
        push = _AIMED_PUSH if aimed else _PUSHES[number]
        targets = _runner_up(judge, rows, number - len(_PUSHES)) if aimed else None
        length = math.ceil(steps / rounds)
        draws = judge.draws[rows].apart("round", number)
        search = _round(judge, rows, targets, detector, push, length, draws, retire)
        images = yield from holding_at(number / rounds, search)
        found = yield from holding_at(number / rounds, detector.examine(images, draws))
        score, held = torch.from_numpy(found["score"]).double(), lowest[rows.cpu()]
        flagged = flags_on(rows.device, found)
        better = ((score < held) | held.isinf()).to(rows.device)
        won = torch.zeros_like(better)
        won[better] = judge.submit(rows[better], images[better], overwrite=True)
        lowest[rows.cpu()] = torch.where(won.cpu(), score, held)
        through[rows[won]] = ~flagged[won]


def flags_on(device: torch.device, found: Columns) -> Tensor:
    return torch.from_numpy(found["flagged"].astype(bool)).to(device)


def _runner_up(judge: Judge, rows: Tensor, turn: int) -> Tensor:
    """Each image's likeliest wrong class, and on later turns the next ones."""
    _, others = judge.split(judge.clean_logits[rows], rows)
    count = min(others.shape[1] - 1, _MOST_TARGETS)
    return others.topk(count).indices[:, turn % count]


def _round(
    judge: Judge,
    rows: Tensor,
    targets: Tensor | None,
    detector: Detector,
    push: float,
    steps: int,
    draws: ImageDraws,
    retire: bool,
) -> Steps[Tensor]:
    """The lowest-scoring of the iterates that fooled the model; the last if none did."""
    threat_model = judge.threat_model
    clean = judge.clean[rows]
    # It moves off the 8-bit grid, where short steps add up, and is always measured on it.
    noise = threat_model.own_noise(draws, clean.shape[1:])
    point = threat_model.project(clean + threat_model.epsilon * noise, clean)
    best, lowest = point.clone(), clean.new_full((len(rows),), torch.inf)
    momentum, passed = torch.zeros_like(clean), torch.zeros_like(rows, dtype=torch.bool)
    going = torch.arange(len(rows), device=rows.device)  # places in `rows`
    for step in range(steps + 1):
        images, now = threat_model.admit(point, clean), rows[going]
        leaf, logits = forward_with_grad(judge, images)
        surrogate_score = detector.surrogate_score(leaf, draws[going])
        wrong = judge.goal_met(logits, now)
        kept = torch.where(wrong, ~(surrogate_score > lowest[going]), lowest[going].isinf())
        copy_where(kept, (best, images.detach()), rows=going)
        copy_where(kept & wrong, (lowest, surrogate_score.detach()), rows=going)
        left = None
        if retire and step % _STEPS_BETWEEN_LOOKS == 0:
            before, fooled = passed[going], going[lowest[going].isfinite()]
            if len(fooled):
                found = yield from detector.examine(best[fooled], draws[fooled])
                passed[fooled] = ~flags_on(rows.device, found)
            left = ~(before & passed[going])
            if not left.any():
                break
        if targets is None:
            there, gain = wrong, log_odds(judge, now, logits)
        else:
            there, gain = logits.argmax(1) == targets[going], -log_odds_loss(logits, targets[going])
        fooling = _unit(attack_gradient(judge, now, gain, leaf))
        hiding = -_unit(attack_gradient(judge, now, surrogate_score, leaf))
        direction = per_image(torch.where(there, push, 1.0)) * fooling + per_image(there) * hiding
        momentum = _MOMENTUM * momentum + _unit(direction)
        ease = (1 + math.cos(math.pi * step / steps)) / 2
        step_size = threat_model.epsilon * (
            _LAST_STEP_SIZE + (_FIRST_STEP_SIZE - _LAST_STEP_SIZE) * ease
        )
        point = threat_model.step(point, momentum, step_size, clean)
        if left is not None:
            going, clean, point, momentum = (part[left] for part in (going, clean, point, momentum))
        yield None
    return best


def _unit(gradient: Tensor) -> Tensor:
    return ThreatModel("l2", None).steepest(gradient)
