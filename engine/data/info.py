"""What is known about imported images, as plain data."""

from typing import Literal

from msgspec import Struct

from fissure.engine.models.info import Shape

Purpose = Literal["evaluation", "training"]
Role = Literal["evaluation", "calibration", "training"]

SMALLEST_SPLIT = 100  # a tenth of fewer images would calibrate nothing
MOST_CALIBRATION = 2000


class DataInfo(Struct, frozen=True, kw_only=True):
    name: str
    purpose: Purpose
    count: int
    class_names: tuple[str, ...]
    numbered: bool  # a label is the number of the model's output, as in an array of labels
    shape: Shape | None  # None if the images differ
    sha256: str
    labelled: bool = True  # if not, the model's own predictions serve as labels
    notes: tuple[str, ...] = ()  # the rules by which images were converted
    warnings: tuple[str, ...] = ()

    @property
    def set_aside(self) -> int:
        """How many images, from the end, serve for calibration alone."""
        if self.purpose == "training" or self.count < SMALLEST_SPLIT:
            return 0
        return min(self.count // 10, MOST_CALIBRATION)

    def rows(self, role: Role | None) -> range:
        boundary = self.count - self.set_aside
        if role is None or not self.set_aside:
            return range(self.count)
        return range(boundary, self.count) if role == "calibration" else range(boundary)

    def split_text(self) -> str:
        if self.purpose == "training":
            return f"All {self.count:,} images are for training."
        if not self.set_aside:
            return (
                f"{self.count:,} images are too few to split, so the same ones serve for "
                "calibration and evaluation. Results may look slightly better than they are."
            )
        return (
            f"{self.count - self.set_aside:,} images are for evaluation. The last "
            f"{self.set_aside:,} are set aside for calibration: settings are chosen on them."
        )
