"""Measures a search's proposals again, to tell a real pattern from lucky dropout masks."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.masks import copy_where
from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.methods.attacks.judge import Judge
from fissure.engine.methods.generation.kuk.params import KukParams
from fissure.engine.methods.generation.kuk.targets import PATTERNS, Targets
from fissure.engine.methods.uncertainty.mc_dropout import DropoutSampler
from fissure.engine.models.classifier import Classifier
from fissure.engine.results.columns import Columns, declare_column

_SHARES = (8, 4, 2, 1)  # a check looks at its count after an eighth of the passes, a quarter, …
# Standard errors by which VRO must be past its threshold to end a search: early, and at the end.
_PLAINLY, _FAIRLY = 3.0, 1.5
_DEVIATION = math.sqrt(0.4 * 0.6)  # of one pass's vote, at either threshold

Stream = Callable[..., torch.Generator]  # gives the same draws for the same key

declare_column("sought", "Pattern sought", "The pattern that the search was aiming for.")
declare_column("found", "Found", "Whether the search met its target once, by the paper's rule.")
declare_column("confirmed", "Confirmed", "Whether the pattern held when it was measured again.")


class Confirmation:
    """Keeps the best image for each target. `rows` always index those targets."""

    def __init__(
        self,
        sampler: DropoutSampler,
        targets: Targets,
        params: KukParams,
        draws: ImageDraws,
        streams: Sequence[Stream] = (),
    ) -> None:
        """Each target has its own `draws`, and for breeding its own of the `streams`."""
        self.sampler = sampler
        self.targets = targets
        self.draws = draws
        self.streams = streams
        self.found = torch.zeros_like(targets.labels, dtype=torch.bool)  # by the paper's rule
        self.settled = torch.zeros_like(self.found)
        self._params = params
        self._last_draws = draws.apart("final")  # whatever the search has drawn by then
        self._images = targets.clean.clone()
        self._margin = targets.clean.new_full((len(targets),), -torch.inf)

    def open(self) -> Tensor:
        """The rows that are still worth searching."""
        return (~self.settled).nonzero()[:, 0]

    def check(self, rows: Tensor, images: Tensor) -> Steps[None]:
        """Measure one eligible image for each row afresh, for as long as it is in doubt."""
        dissent, passes = torch.zeros_like(rows), 0
        for share in _SHARES:
            if not len(rows):
                return
            more = self._params.confirming_passes // share - passes
            dissent += yield from self.sampler.dissent(images, more, self.draws[rows])
            passes += more
            in_doubt = ~self.rule(rows, images, dissent, passes)
            rows, images, dissent = rows[in_doubt], images[in_doubt], dissent[in_doubt]

    def rule(
        self,
        rows: Tensor,
        images: Tensor,
        dissent: Tensor,
        passes: int,
        eligible: Tensor | bool = True,
    ) -> Tensor:
        """Takes in a check's count so far, and says whether it is decided. It waits for nothing."""
        last = passes == self._params.confirming_passes
        margin = self.targets[rows].vro_margin(dissent[:, None], passes)[:, 0]
        error = _DEVIATION / math.sqrt(passes)
        settled = (margin > (_FAIRLY if last else _PLAINLY) * error) & eligible
        decided = settled | (margin <= 0) | last
        better = settled | (decided & eligible & (margin - error > self._margin[rows]))
        copy_where(better, (self._images, images), (self._margin, margin - error), rows=rows)
        self.settled[rows] |= settled
        return decided

    def fall_back(self, rows: Tensor, images: Tensor) -> None:
        """Where a search ended, which stands for the rows that never had an image checked."""
        copy_where(self._margin[rows].isinf(), (self._images, images), rows=rows)

    def findings(self, model: Classifier) -> Steps[Columns]:
        """The passes that chose an image do not count: each is measured once more."""
        targets, params = self.targets, self._params
        judge = Judge(model, targets.clean, targets.labels, params.threat_model)
        judge.submit(torch.arange(len(targets), device=model.device), self._images)
        judged = {k: torch.as_tensor(v, device="cpu").numpy() for k, v in judge.findings().items()}
        del judged["bad_gradient"], judged["no_gradient"]
        measuring = self.sampler.measure(judge.images, params.confirming_passes, self._last_draws)
        measured = yield from holding_at(None, measuring)
        sought = np.array(PATTERNS)[targets.patterns.cpu().numpy()]
        confirmed = (
            (measured["pattern"] == sought)
            & (measured["prediction"] == judged["prediction"])
            & targets.answer_met(judge.logits.argmax(1, keepdim=True))[:, 0].cpu().numpy()
        )
        found = self.found.cpu().numpy() | confirmed
        return measured | judged | {"sought": sought, "found": found, "confirmed": confirmed}
