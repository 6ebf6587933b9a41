"""Takes broken images out of a search, at the price of one wait for a GPU in each step."""

import torch
from torch import Tensor

from fissure.engine.core.devices import is_gpu
from fissure.engine.core.progress import Steps
from fissure.engine.methods.attacks.judge import Judge


class Sieve:
    """Hands the judge each iterate that looks like a success.

    To learn its ruling at once would be a second wait. So on a GPU that is read along with the next
    step's answers, and a broken image takes one step more, of which the judge sees nothing.
    """

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.broken = torch.zeros_like(judge.labels, dtype=torch.bool)  # firmly, through this sieve
        self.retired = 0

    def sift(
        self,
        rows: Tensor,
        images: Tensor,
        logits: Tensor,
        epsilon: Tensor | None = None,
        among: Tensor | bool = True,
    ) -> Steps[Tensor | None]:
        """The places in `rows` of the images to go on with; None if that is all of them."""
        judge, broken = self._judge, self.broken[rows]
        promising = judge.promising(rows, logits) & ~broken & among
        promising, broken = torch.stack([promising, broken]).cpu()
        # Both are sent now, while the GPU has nothing queued that the copy would wait for.
        chosen, left = _places(promising, rows.device), self._left(broken, rows.device)
        for part in () if chosen is None else chosen.split(judge.model.batch_size):
            radius = None if epsilon is None else epsilon[part]
            self.broken[rows[part]] = judge.submit(rows[part], images[part], radius)
            yield None
        if chosen is not None and not is_gpu(rows.device):
            left = self._left(self.broken[rows], rows.device)
        self.retired += 0 if left is None else len(rows) - len(left)
        return left

    @staticmethod
    def _left(broken: Tensor, device: torch.device) -> Tensor | None:
        return (~broken).nonzero()[:, 0].to(device) if broken.any() else None


def _places(mask: Tensor, device: torch.device) -> Tensor | None:
    return mask.nonzero()[:, 0].to(device) if mask.any() else None
