"""Signs that a model's gradients mislead an attack, and what is done about each.

See Carlini and others, "On Evaluating Adversarial Robustness" (2019, arXiv:1902.06705).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.methods.attacks import losses
from fissure.engine.methods.attacks.ensemble.cosine_pgd import cosine_pgd
from fissure.engine.methods.attacks.ensemble.state import AttackState, SurrogateState
from fissure.engine.methods.attacks.gradient_masking.bpda import BpdaNetwork, graph_of, with_bpda
from fissure.engine.methods.attacks.gradient_masking.detect import GradientMasking
from fissure.engine.methods.attacks.gradient_masking.members import member_views
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import attacker_view
from fissure.engine.methods.attacks.gradient_masking.straight_through import rounding_steps
from fissure.engine.methods.attacks.gradients import forward_with_grad
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.attacks.threat_model import ThreatModel
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.opaque import Opaque
from fissure.engine.models.pixel_thresholds import thresholds_pixels
from fissure.engine.results.columns import declare_column

_WIDESPREAD = 0.1  # the share of images that makes a sign more than an oddity
_SATURATED_LEAD = 80  # beyond it the other classes' probabilities underflow in float32
_TELLING_SHARE, _TELLING_LEAST = 0.05, 3
_BLACK_BOX_DOUBT = 0.2  # of the survivors of the gradient attacks
_UNLIMITED_IMAGES, _UNLIMITED_STEPS = 8, 30
THE_MEMBERS = "the members"


@dataclass(frozen=True, kw_only=True)
class MaskingSign:
    key: str  # in the summary
    column: str | None = None  # marks the images that show it; a sign of the whole model has none
    label: str = ""  # of that column
    seen: str
    remedy: str


ZERO = MaskingSign(
    key="zero-gradients",
    column="zero_gradient",
    label="Zero gradient",
    seen="The gradient was zero, so it showed no way to go.",
    remedy="Started from random points, and gave Square more queries if the gradient stayed zero.",
)
NOT_FINITE = MaskingSign(
    key="nan-gradients",
    column="bad_gradient",
    label="Bad gradient",
    seen="The gradient was not a finite number.",
    remedy="Took gradients just inside the pixel range, and gave Square more queries if that "
    "failed.",
)
SATURATED = MaskingSign(
    key="saturated-outputs",
    column="saturated",
    label="Saturated output",
    seen="The model was so sure that the usual loss had no slope.",
    remedy="Used losses that ignore the scale of the model's scores.",
)
ROUNDING = MaskingSign(
    key="rounding",
    column="rounding",
    label="Rounded inside",
    seen="The model rounds values or takes their sign, which blocks gradients.",
    remedy="Passed gradients straight through those steps.",
)
DECISIONS = MaskingSign(
    key="hard-decisions",
    seen="The model has a vote, an argmax or a threshold, which no gradient passes.",
    remedy="Attacked a smooth stand-in for those steps, and the members of any vote.",
)
UNEXPLAINED = MaskingSign(
    key="unexplained-change",
    seen="The model's scores change in a way that its gradient does not show.",
    remedy="Attacked any class scores inside the model, and gave Square more queries and images.",
)
MEMBERS = MaskingSign(
    key="members-win",
    seen="Class scores inside the model led to images that its own gradient did not.",
    remedy="Attacked those scores together and one by one.",
)
RANDOM = MaskingSign(
    key="randomness",
    column="random_answer",
    label="Random answer",
    seen="The model gave different scores for the same image.",
    remedy="Averaged each step over several passes, and judged the result on fresh ones.",
)
BLACK_BOX = MaskingSign(
    key="black-box-wins",
    column="black_box_won",
    label="Only Square broke it",
    seen="Square, which uses no gradients, broke images that the gradient attacks could not.",
    remedy="Gave Square more queries and more images.",
)
UNLIMITED = MaskingSign(
    key="unlimited-attack-fails",
    column="unlimited_failed",
    label="Stood without a limit",
    seen="The gradient attack failed even when it could change the image without limit.",
    remedy="Tried a smoothed gradient through the first layers, and gave Square more queries and "
    "images.",
)
SIGNS = (
    ZERO,
    NOT_FINITE,
    SATURATED,
    ROUNDING,
    DECISIONS,
    UNEXPLAINED,
    MEMBERS,
    RANDOM,
    BLACK_BOX,
    UNLIMITED,
)

for _sign in SIGNS:
    if _sign.column and _sign is not NOT_FINITE:  # the judge's own
        declare_column(_sign.column, _sign.label, _sign.seen)
declare_column("in_doubt", "In doubt", "It stood, but the model's gradients could not be trusted.")


def more_than_luck(won: int, survivors: int) -> bool:
    """Whether another attack broke more of the gradient's survivors than a restart would."""
    return won >= max(_TELLING_LEAST, _TELLING_SHARE * survivors)


@dataclass(frozen=True)
class GradientMode:
    """A way to take the model's gradients."""

    view: Classifier | None = None  # by default, the judge's `gradient_model`
    straight_through: bool = False  # at the roundings in autograd's record


class MaskingMonitor:
    """Marks the images that show a sign, and changes how the attacks query the model."""

    def __init__(self, state: AttackState, masking: GradientMasking) -> None:
        self.state = state
        self._masking = masking
        self._blind = masking.unexplained  # the gradients are useless, whatever is done about them
        self.modes = [GradientMode()]  # the first is the one that must work
        self.softened: Classifier | None = None  # a view whose gradients work where its own fail
        self.before_squares()
        self._flags = state.judge.flags
        for column in (*(sign.column for sign in SIGNS if sign.column), "in_doubt"):
            self._flags.setdefault(column, torch.zeros_like(state.judge.labels).bool())

    @property
    def gradients_mislead(self) -> bool:
        """Whether they do so in a way that only Square can make up for."""
        return self._blind or bool(self.softened or self._marked(BLACK_BOX).any())

    def check_outputs(self, passes: int) -> None:
        state, judge = self.state, self.state.judge
        state.use_eot(passes)
        if judge.is_random:
            self._mark(RANDOM, judge.seeds)
        top = judge.clean_logits[judge.seeds].topk(2).values
        saturated = judge.seeds[top[:, 0] - top[:, 1] > _SATURATED_LEAD]
        if self._widespread(saturated):
            self._mark(SATURATED, saturated)

    def check_gradients(self) -> Steps[None]:
        state, judge = self.state, self.state.judge
        # A program shows its roundings only in autograd's record.
        recorded = not graph_of(judge.model) and rounding_steps(
            forward_with_grad(judge, judge.clean[:1])[1]
        )
        if recorded or self._masking.rounding:
            self._mark(ROUNDING, judge.seeds)
        own = GradientMode(judge.model)
        self.use(own)
        flat, broken = yield from self._faulty_gradients()
        if self._widespread(flat):
            self._mark(ZERO, flat)
        has_bpda = bool(recorded) or judge.bpda_model is not judge.model
        if has_bpda:
            # Where the model's own gradient gets past a jump, it may be the better one.
            borrowed = isinstance(judge.model.network, Opaque) and not recorded  # so it is the same
            mode = GradientMode(straight_through=bool(recorded))
            self.modes = [mode] if self._widespread(flat) or borrowed else [mode, own]
        if thresholds_pixels(judge.model):  # the smoothed gradient first, and then the true ones
            true = (replace(mode, view=mode.view or judge.bpda_model) for mode in self.modes)
            self.modes = [GradientMode(), *true]
        self.use(self.modes[0])
        state.inset = len(broken) > 0
        if has_bpda or state.inset:
            flat, broken = yield from self._faulty_gradients()
        self._blind |= self._widespread(flat) or self._widespread(broken)

    def use(self, mode: GradientMode) -> None:
        self.state.gradient_model, self.state.straight_through = mode.view, mode.straight_through

    def surrogates(self) -> list[tuple[str, AttackState]]:
        """What else is worth attacking, each with its name.

        Members are sought in any model: a saturated one hides as much as a vote does.
        """
        judge, found = self.state.judge, []
        if self._masking.decisions and (
            smooth := BpdaNetwork.of(judge.model, judge.clean, smooth=True)
        ):
            found.append(("the stand-in", judge.model.with_network(smooth)))
        views = member_views(judge.model, judge.clean, with_output=self._masking.unexplained)
        found += [(THE_MEMBERS, view) for view in views]
        return [(name, SurrogateState(self.state, view)) for name, view in found]

    def _faulty_gradients(self) -> Steps[tuple[Tensor, Tensor]]:
        """The seeds whose gradient is zero, and those whose gradient is not finite."""
        judge, flagged = self.state.judge, self._marked(NOT_FINITE)
        rows, earlier = judge.seeds, flagged.clone()
        flagged.zero_()
        loss = losses.scale_free(judge, judge.clean_logits)
        _, gradient = yield from self.state.gradient(rows, judge.clean[rows], loss)
        broken = flagged[rows]
        flagged |= earlier
        return rows[~gradient.flatten(1).any(1) & ~broken], rows[broken]

    def check_without_limit(self) -> Steps[None]:
        """With the whole range of every pixel to use, a sound gradient attack always succeeds."""
        state, judge = self.state, self.state.judge
        rows = state.standing()[: min(_UNLIMITED_IMAGES, judge.model.pool_unit)]
        if not len(rows):
            return
        true = judge.bpda_model if thresholds_pixels(judge.model) else None
        stood = yield from self._stand_without_limit(rows, true)
        if 2 * len(stood) <= len(rows):
            return
        self._mark(UNLIMITED, stood)
        if "layers" in judge.model.info.capabilities:
            view = with_bpda(attacker_view(judge.model, soft=True), judge.clean)
            stood = yield from self._stand_without_limit(rows, view)
            self.softened = view if 2 * len(stood) <= len(rows) else None
        self._blind |= self.softened is None

    def _stand_without_limit(self, rows: Tensor, view: Classifier | None) -> Steps[Tensor]:
        state, judge = self.state, self.state.judge
        whole = ThreatModel(judge.threat_model.norm, None).widest(judge.clean)
        threat_model = ThreatModel(judge.threat_model.norm, whole, quantize=False)
        unlimited = AttackState(
            Judge(judge.model, judge.clean[rows], judge.labels[rows], threat_model)
        )
        unlimited.eot_passes, unlimited.gradient_model = state.eot_passes, view
        unlimited.straight_through, unlimited.inset = state.straight_through, state.inset
        seeds, loss = (
            unlimited.standing(),
            losses.scale_free(unlimited.judge, unlimited.clean_logits),
        )
        attacking = cosine_pgd(
            unlimited, seeds, unlimited.judge.clean[seeds], loss, _UNLIMITED_STEPS
        )
        yield from holding_at(None, attacking)
        return rows[unlimited.standing()]

    def before_squares(self) -> None:
        self._survivors = self.state.standing()
        self._margins = self.state.best_margins[self._survivors]

    @property
    def square_gains(self) -> bool:
        """Whether Square has gone half of the way that the gradient attacks left on any image."""
        gained = self.state.best_margins[self._survivors] > self._margins / 2
        return bool((gained & (self._margins < 0)).any())

    def check_black_box(self) -> None:
        survivors = self._survivors
        won = survivors[~torch.isin(survivors, self.state.standing())]
        if more_than_luck(len(won), len(survivors)) or self.gradients_mislead:
            self._mark(BLACK_BOX, won)

    def conclude(self) -> None:
        """Marks the survivors, if they may owe it to masking that was not overcome."""
        standing, won = self.state.standing(), int(self._marked(BLACK_BOX).sum())
        if self._blind or won > _BLACK_BOX_DOUBT * (won + len(standing)):
            self._flags["in_doubt"][standing] = True

    def _widespread(self, rows: Tensor) -> bool:
        return len(rows) >= _WIDESPREAD * len(self.state.judge.seeds)

    def _mark(self, sign: MaskingSign, rows: Tensor) -> None:
        self._marked(sign)[rows] = True

    def _marked(self, sign: MaskingSign) -> Tensor:
        assert sign.column
        return self._flags[sign.column]
