"""What a network costs, and where it parts into a backbone, a last block and a head."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fissure.engine.models.batch_axes import BatchAxes
from fissure.engine.models.classifier import Classifier, as_logits
from fissure.engine.models.graph import INPUT, Node
from fissure.engine.models.input_transforms.settings import Crops

_OPERATIONS_PER_HIDDEN_PIXEL = 25_000  # as in ResNet-18, for a model that does not show its layers
# A MobileNet spends its time on writing values, each of which takes as long as so many operations.
_OPERATIONS_PER_VALUE = 100
_COSTLY_WORK = 2e8  # above ResNet-20 at 32 pixels, and below any MobileNet at 224
_REFERENCE_WORK = 4.25e9  # ResNet-18 at 224 pixels


@dataclass(frozen=True)
class Parts:
    """Places are values of the graph. `operations[v]` is the cost of one image up to value v."""

    operations: tuple[int, ...]
    cuts: tuple[int, ...]

    @classmethod
    def of(cls, model: Classifier) -> "Parts":
        if model not in _measured:
            _measured[model] = cls._measure(model)
        return _measured[model]

    @classmethod
    def _measure(cls, model: Classifier) -> "Parts":
        layout, operations = BatchAxes.of(model), [0]
        shapes = layout.shapes
        for value, node in enumerate(model.graph.wiring, 1):
            if node.op in ("Conv2d", "Linear"):
                terms = model.graph.layers[value - 1].get_parameter("weight")[0].numel()
            else:
                terms = shapes[node.inputs[0]][-1] if _is_product(node) else 0
            operations.append(operations[-1] + 2 * terms * shapes[value].numel())
        return cls(tuple(operations), layout.cuts)

    def share_after(self, value: int) -> float:
        """The share of the network's operations that come after `value`."""
        return 1 - self.operations[value] / max(self.operations[-1], 1)

    def _last_cut_before_work(self, end: int) -> int:
        earlier = (cut for cut in self.cuts if self.operations[cut] < self.operations[end])
        return max(earlier, default=INPUT)

    @property
    def head(self) -> int:
        """The value that the last weighted layer takes: the model's features."""
        return self._last_cut_before_work(len(self.operations) - 1)

    @property
    def last_block(self) -> int:
        """The value that the last block before the head takes."""
        return self._last_cut_before_work(self.head)


_measured: WeakKeyDictionary[Classifier, Parts] = WeakKeyDictionary()


def _is_product(node: Node) -> bool:
    return node.args.get("function") == "matmul"


def operations_per_image(model: Classifier) -> int:
    """Multiplications and additions in one forward pass. It is the same on every machine."""
    if "layers" in model.info.capabilities:
        return Parts.of(model).operations[-1]
    return _OPERATIONS_PER_HIDDEN_PIXEL * torch.Size(model.info.input_shape).numel()


def _work_per_image(model: Classifier) -> int:
    return operations_per_image(model) + _OPERATIONS_PER_VALUE * model.values_per_image


def is_costly(model: Classifier) -> bool:
    """Whether defaults that were made for digits would take hours on it."""
    return _work_per_image(model) >= _COSTLY_WORK


def affordable_count(model: Classifier, on_resnet18: int, least: int, most: int) -> int:
    """How many of something cost this model as much as `on_resnet18` cost ResNet-18."""
    return min(max(round(on_resnet18 * _REFERENCE_WORK / _work_per_image(model)), least), most)


def logits_and_features(
    model: Classifier, images: Tensor, head: int | None
) -> tuple[Tensor, Tensor]:
    """Scores one batch. Features are those at value `head`, or the logits if that is None."""
    with torch.no_grad():
        if head is None:
            logits = model(images)
            return logits, logits
        features = model.graph(model.prepare(images), stop=head) if head else images
        averaged = isinstance(model.info.repair, Crops)
        if model.network is model.graph and not averaged and head:
            logits = as_logits(model.graph(features, start=head))
        else:  # a runtime, or the mean over crops, has the last word
            logits = model(images)
    if features.ndim == 4 and head:
        features = features.mean((2, 3))
    return logits, features.flatten(1)


def own_runtime(model: Classifier) -> Classifier | None:
    """The model, if its graph only imitates it, as a quantised one's does. Ask it for answers."""
    return None if model.network is model.graph else model
