"""What a training has done so far, and its live plots."""

from collections.abc import Sequence

from msgspec import Struct

from fissure.engine.jobs.context import Job
from fissure.engine.results.blocks import Block, ColourRole, Curves, Guide, Note, Series
from fissure.engine.results.stats import Rate


class ValidationResult(Struct, frozen=True):
    """The model on the calibration images, at one point of its training."""

    epochs: float
    clean: Rate
    probe: Rate | None = None  # under a short attack on the weights of that moment
    transfer: Rate | None = None  # on fixed cases
    degraded: Rate | None = None  # under the damage that it trains on
    loss: float | None = None
    on_training: bool = False  # no images were set aside, so training images stood in

    @property
    def role(self) -> str:
        return "training" if self.on_training else "calibration"


class TrainingHistory(Struct):
    steps: int = 0
    epochs: float = 0.0
    seconds: float = 0.0  # counted only where the recipe has a time limit
    done: float = 0.0
    losses: list[tuple[float, float]] = []  # (epochs done, mean loss since the point before)
    unplotted: list[float] = []  # the losses since the last point
    first_loss: float | None = None
    checks: list[ValidationResult] = []
    checks_passed: int = 0  # a slow step may pass several places for a check at once
    best: int | None = None  # the check whose weights are kept; the last weights if None
    sound_at: float = 0.0  # the epochs done when the loss was last seen to be sound
    diverged: bool = False
    finished: bool = False


def record_name(kind: str, training: str) -> str:
    return f"{kind}-{training}" if training else kind


def history_of(job: Job, name: str = "") -> TrainingHistory:
    return job.kept_as(record_name("history", name), TrainingHistory) or TrainingHistory()


def learning_curves(history: TrainingHistory, suffix: str = "") -> list[Block]:
    """`suffix` goes after each title, to tell several trainings apart."""
    blocks: list[Block] = []
    if history.losses:
        epochs, losses = zip(*history.losses, strict=True)
        caption = "The loss should fall, and level off as learning ends."
        series = Series("Loss", epochs, losses, "retrained")
        blocks.append(Curves(f"Training loss{suffix}", caption, "Epochs", "Loss", (series,)))
    if history.checks:
        blocks.append(_accuracy_curves(history, suffix))
    if history.diverged:
        blocks.append(Note(divergence_text(history), "bad"))
    return blocks


def divergence_text(history: TrainingHistory) -> str:
    kept = f"after {history.sound_at:.3g} epochs" if history.sound_at else "before the first step"
    return (
        f"Training diverged in epoch {int(history.epochs) + 1}: the loss has exploded. "
        f"The last good weights, from {kept}, were kept."
    )


def _accuracy_curves(history: TrainingHistory, suffix: str) -> Curves:
    checks, first = history.checks, history.checks[0]
    caption = f"On {first.clean.total:,} {first.role} images, "
    caption += "as none are set aside." if first.on_training else "which it does not learn from."
    if first.probe:
        caption += (
            f" The probe is a short attack on {first.probe.total:,} of them, made afresh each "
            "time. It shows the trend; a full attack leaves fewer standing."
        )
    lines: list[tuple[str, Sequence[Rate | None], ColourRole]] = [
        ("Clean", [check.clean for check in checks], "clean"),
        ("Probe attack", [check.probe for check in checks], "adversarial"),
        ("Damaged", [check.degraded for check in checks], "retrained"),
        ("Transfer (not robustness)", [check.transfer for check in checks], "other"),
    ]
    epochs = tuple(check.epochs for check in checks)
    series = tuple(
        Series(name, epochs, tuple(100 * rate.value for rate in rates if rate), colour_role)
        for name, rates, colour_role in lines
        if rates[0]
    )
    chosen = (
        history.finished and not history.diverged and history.best not in (None, len(checks) - 1)
    )
    guides = (Guide("x", checks[history.best or 0].epochs, "kept"),) if chosen else ()
    title, y_range = f"Accuracy in training{suffix}", (0, 100) if len(series) > 1 else None
    return Curves(title, caption, "Epochs", "Accuracy (%)", series, y_range, guides)
