"""Where the values of a graph hold their images.

A transformer may put its tokens first, or fold its windows into the batch.
"""

from dataclasses import dataclass

import torch

from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import cuts, image_values


@dataclass(frozen=True)
class BatchAxes:
    """Each tuple is indexed by value."""

    shapes: tuple[torch.Size, ...]  # for one image
    axes: tuple[int | None, ...]  # the dimension that grows with the batch; None in a constant
    cuts: tuple[int, ...]  # those with one row for each image, which can be split or repeated

    @classmethod
    def of(cls, model: Classifier) -> "BatchAxes":
        nodes, shapes = model.graph.wiring, _shapes(model, 1)
        if any(node.op == "Permute" for node in nodes):
            axes = [_growing(*pair) for pair in zip(shapes, _shapes(model, 2), strict=True)]
        else:
            moving = image_values(nodes)
            axes = [0 if value in moving else None for value in range(len(shapes))]
        whole = [cut for cut in cuts(nodes) if axes[cut] == 0 and shapes[cut][0] == 1]
        return cls(tuple(shapes), tuple(axes), tuple(whole))


def _shapes(model: Classifier, count: int) -> list[torch.Size]:
    images = torch.zeros(count, *model.info.input_shape, device=model.device)
    shapes = [images.shape]
    with torch.no_grad():
        model.graph(images, tap=lambda _, tensor: shapes.append(tensor.shape))
    return shapes


def _growing(one: torch.Size, two: torch.Size) -> int | None:
    return next((axis for axis, length in enumerate(one) if length != two[axis]), None)
