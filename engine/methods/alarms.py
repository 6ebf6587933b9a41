"""A model with two classes as an alarm: what it misses and raises falsely at each threshold."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from torch import Tensor

from fissure.engine.core.errors import UserError
from fissure.engine.core.wording import listed, quoted
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.params import About
from fissure.engine.models.info import ModelInfo
from fissure.engine.results.blocks import Group, Threshold, where
from fissure.engine.results.columns import declare_column
from fissure.engine.results.stats import Rate

AlarmClassKey = Annotated[
    str | None,
    About(
        "Alarm class",
        "With two classes, the one that must not be missed. Left open, it is the one whose name "
        "tells of a fault, else a clearly rarer one, else the second.",
        advanced=True,
    ),
]
AlarmThresholdKey = Annotated[
    float,
    About(
        "Alarm threshold",
        "With two classes, the probability of the alarm class from which an image raises the "
        "alarm. Lower misses fewer, and raises more false alarms. Accuracy does not depend on it.",
        low=0,
        high=1,
        advanced=True,
    ),
]

_COLUMNS = ("probability_0", "probability_1")
declare_column(
    _COLUMNS[0], "Probability of the first class", "As the model gives it.", is_share=True
)
declare_column(
    _COLUMNS[1], "Probability of the second class", "As the model gives it.", is_share=True
)

_FAULT = re.compile(
    r"\b(abnormal|anomal\w*|bad|broken|crack\w*|damage\w*|defect\w*|disease\w*|fail\w*|fake"
    r"|fault\w*|malignant|ng|nok|positive|reject\w*)\b"
)
_SOUND = re.compile(r"\b(benign|good|healthy|intact|negative|normal|ok|okay|pass\w*)\b")
_NEGATION = re.compile(r"\b(no|non|not|without)\b")
_CLEARLY_RARER = 1 / 3


def probability_columns(logits: Tensor) -> dict[str, Tensor]:
    """What `Alarms` needs stored. Both, so that either class can be taken for the alarm."""
    return dict(zip(_COLUMNS, logits.softmax(1).T, strict=True)) if logits.shape[1] == 2 else {}


def named_class(given: str | None, model: ModelInfo) -> int | None:
    """The output that the user means, by its name, its name in the data, or its number."""
    if given is None:
        return None
    if model.classes != 2:
        raise UserError(
            f"An alarm class needs a model with two classes, and this has {model.classes:,}.",
            "Leave the alarm class out.",
        )
    names = [*zip(model.class_names, (0, 1), strict=True), *model.label_map.items()]
    for spelt in (str, str.casefold):
        for name, output in (*names, ("0", 0), ("1", 1)):
            if spelt(name) == spelt(given.strip()):
                return output
    raise UserError(
        f"The model has no class {quoted(given)}.", f"Choose from: {listed(model.class_names)}."
    )


def _usual_class(labels: np.ndarray, model: ModelInfo) -> int:
    first, second = map(_alarming, model.class_names)
    if first != second:
        return int(second > first)
    return 0 if 0 < (labels == 0).mean() < _CLEARLY_RARER else 1


def _alarming(name: str) -> int:
    words = re.sub(r"[\W_]+", " ", name.casefold())
    sense = bool(_FAULT.search(words)) - bool(_SOUND.search(words))
    if _NEGATION.search(words):  # "not ok" alarms, while "no crack" and "no tumour" do not
        return 1 if sense < 0 else -1
    return sense


@dataclass(frozen=True)
class Alarms:
    images: ImageSet
    names: tuple[str, ...]
    alarm: int
    threshold: float

    @classmethod
    def of(
        cls, images: ImageSet, model: ModelInfo, alarm_class: str | None, threshold: float
    ) -> "Alarms | None":
        """None unless the images have the `probability_columns`."""
        if model.classes != 2 or _COLUMNS[0] not in images.columns:
            return None
        named = named_class(alarm_class, model)
        alarm = _usual_class(images.labels, model) if named is None else named
        return cls(images, model.class_names, alarm, threshold)

    @property
    def _should_raise(self) -> np.ndarray:
        return self.images.labels == self.alarm

    def _raised(self, threshold: float) -> np.ndarray:
        return self.images[_COLUMNS[self.alarm]] >= threshold

    @property
    def missed(self) -> Rate:
        rows = self._should_raise
        return Rate.of(~self._raised(self.threshold)[rows], self.images.groups[rows])

    @property
    def false_alarms(self) -> Rate:
        rows = ~self._should_raise
        return Rate.of(self._raised(self.threshold)[rows], self.images.groups[rows])

    def summary(self) -> dict[str, Any]:
        found: dict[str, Any] = {"class": self.names[self.alarm], "threshold": self.threshold}
        for key, rate in (("missed", self.missed), ("false_alarms", self.false_alarms)):
            found |= {key: rate.hits, f"{key}_of": rate.total, **rate.summary(f"{key}_rate")}
            if not rate.total:
                found[f"{key}_rate"] = None
        return found

    def block(self) -> Threshold:
        thresholds = sorted({*(step / 100 for step in range(101)), self.threshold})
        should, name = self._should_raise, self.names[self.alarm]
        raised = [self._raised(threshold) for threshold in thresholds]
        return Threshold(
            "Missed and false alarms",
            f"An image raises the alarm if the model's probability of {quoted(name)} reaches the "
            "threshold. A threshold chosen on these images will do a little worse on new ones.",
            _COLUMNS[self.alarm],
            Group(name, where(label=self.alarm), "adversarial"),
            Group(self.names[1 - self.alarm], where(label=1 - self.alarm), "clean"),
            tuple(thresholds),
            missed=tuple(int((should & ~one).sum()) for one in raised),
            false_alarms=tuple(int((~should & one).sum()) for one in raised),
            totals=(int(should.sum()), int((~should).sum())),
            chosen=self.threshold,
            independent=(self.missed.independent, self.false_alarms.independent),
        )
