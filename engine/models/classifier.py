"""The one wrapper that every method sees."""

import copy
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from fissure.engine.core.devices import free_memory, is_gpu
from fissure.engine.core.errors import UserError
from fissure.engine.core.oom import affordable
from fissure.engine.core.precision import use_full_precision
from fissure.engine.models.graph import Node, pruned
from fissure.engine.models.info import ModelInfo, Output
from fissure.engine.models.input_transforms.apply import defended_logits, transformed
from fissure.engine.models.network import Network
from fissure.engine.models.opaque import Opaque
from fissure.engine.models.runtime_backed import RuntimeBacked

# Values held by one batch's forward pass: near the cache on a CPU, well inside memory on a GPU.
_BATCH_VALUES = {"cpu": 2**25, "mps": 2**27, "cuda": 2**29}
_BATCH_LIMIT = {"cpu": 256, "mps": 1024, "cuda": 4096}
_SMALLEST_BATCH = 4
# Of a GPU's free memory, for each value of a pass. A value takes 4, and the rest is for gradients,
# cuDNN's workspace and the attacks' own images.
_BYTES_PER_VALUE = 10
_MOST_PASS_VALUES = 2**33  # a larger pass is no quicker, and is slow to stop


class Classifier(nn.Module):
    """Takes NCHW floats in [0,1] and returns logits, whatever the file did."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.network = network
        self.info = info
        self._free_memory: dict[str, int] = {}  # on each GPU, when this model first asked
        for name in ("mean", "std"):
            values = getattr(info.preprocessing, name)
            self.register_buffer(name, torch.tensor(values, device="cpu").float().view(-1, 1, 1))
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def _layers(self) -> Network | None:
        if isinstance(self.network, Opaque) and "layers" in self.network.capabilities:
            return self.network.translation
        return self.network if isinstance(self.network, Network) else None

    @property
    def graph(self) -> Network:
        """The layers. A quantised model's are dequantised, so only `forward` gives its answers."""
        if self._layers is None:
            raise UserError(
                f"The layers of {self.info.name} cannot be reached.",
                "Export the model as ONNX, and open that file.",
            )
        return self._layers

    def prepare(self, images: Tensor) -> Tensor:
        """Pixels as the network gets them: repaired, if the model has a repair, and scaled."""
        return self._scaled(transformed(self.info.repair, images) if self.info.repair else images)

    def _scaled(self, images: Tensor) -> Tensor:
        preprocessing = self.info.preprocessing
        if preprocessing.channels == "bgr":
            images = images.flip(1)
        if preprocessing.scale != 1:
            images = images * preprocessing.scale
        if any(preprocessing.mean) or set(preprocessing.std) != {1}:
            images = (images - self.mean) / self.std
        return images

    def forward(self, images: Tensor) -> Tensor:
        if self.info.repair:
            return defended_logits(self.info.repair, self._undefended, images)
        return self._undefended(images)

    def _undefended(self, images: Tensor) -> Tensor:
        return as_logits(self.network(self._scaled(images)))

    def traceable(self, images: Tensor) -> Tensor:
        """As `forward`, at any batch size once it is traced. The repair must draw nothing."""
        return as_logits(self.network(self.prepare(images)))

    def logits(self, images: Tensor) -> Tensor:
        """Scores any number of images, without gradients."""
        with torch.no_grad():
            return torch.cat([self(batch) for batch in images.split(self.batch_size)])

    def placed(self, device: torch.device) -> "Classifier":
        """Makes a private copy on `device`."""
        twin = copy.deepcopy(self).to(device)
        use_full_precision()  # only now, since copying a program loads its code
        for layer in twin.modules():
            # Convolutions and pooling are faster with channels last; the weights decide the layout.
            if isinstance(layer, nn.Conv2d) and self._layers:
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
        return twin

    def with_nodes(self, nodes: Sequence[Node]) -> "Classifier":
        """Makes a classifier with the same preprocessing and device, round another graph."""
        return Classifier(Network(nodes), self.info).placed(self.device)

    def with_network(self, network: nn.Module) -> "Classifier":
        """The same preprocessing and repair round `network`, which is not copied or changed."""
        twin = Classifier(nn.Identity(), self.info).to(self.device)
        twin.network, twin.values_per_image = network, self.values_per_image
        twin._free_memory = self._free_memory
        return twin

    @property
    def batch_size(self) -> int:
        """The images in one pass. It follows the free memory, so no result may depend on it."""
        device = self.device
        if not is_gpu(device):
            return affordable(self.nominal_batch)
        if str(device) not in self._free_memory:
            self._free_memory[str(device)] = free_memory(device)
        values = self._free_memory[str(device)] // _BYTES_PER_VALUE
        # A runtime answers on the CPU, and cannot be stopped within a pass.
        most = (
            _BATCH_VALUES[device.type]
            if isinstance(self.network, RuntimeBacked)
            else _MOST_PASS_VALUES
        )
        return affordable(self._batch_of(min(values, most), device.type))

    @property
    def nominal_batch(self) -> int:
        """A CPU's batch, on any device: the unit for samples that shrink with the model's cost."""
        return self._usual_batch("cpu")

    @property
    def pool_unit(self) -> int:
        """A usual batch for this kind of device: the unit for images that are searched together."""
        return self._usual_batch(self.device.type)

    def _usual_batch(self, kind: str) -> int:
        least = _SMALLEST_BATCH * self.values_per_image
        return self._batch_of(max(_BATCH_VALUES[kind], least), kind)

    def _batch_of(self, values: int, kind: str) -> int:
        passes = self.info.repair.passes if self.info.repair else 1
        fitting = max(values // self.values_per_image // passes, 1)
        return min(1 << (fitting.bit_length() - 1), _BATCH_LIMIT[kind])

    @cached_property
    def values_per_image(self) -> int:
        image = torch.zeros(1, *self.info.input_shape, device=self.device)
        if self._layers is None:
            return 100 * image.numel()  # typical of convolutional networks
        sizes = [image.numel()]
        with torch.no_grad():
            self._layers(image, tap=lambda _, value: sizes.append(value.numel()))
        return sum(sizes)


def as_logits(output: Tensor) -> Tensor:
    """Gives one row for each image. A single logit becomes its two-logit twin."""
    output = output.reshape(output.shape[0], -1)  # `len` would fix a traced model's batch size
    return torch.cat([torch.zeros_like(output), output], 1) if output.shape[1] == 1 else output


def without_final_activation(nodes: Sequence[Node]) -> tuple[list[Node], Output]:
    """Cut off a closing softmax or sigmoid, whose saturation would hide gradients from attacks."""
    kept = list(nodes)
    output: Output = "logits"
    end = len(kept)
    logarithm = False
    while end:
        node = kept[end - 1]
        if node.op in ("Softmax", "Sigmoid", "LogSoftmax"):
            if output == "logits":
                as_log = logarithm or node.op == "LogSoftmax"
                output = "log-probabilities" if as_log else "probabilities"
            kept = pruned(kept, node.inputs[0])
            end = len(kept)
        elif node.args.get("always"):  # dropout that stays on is part of the answer
            break
        elif node.op in ("Reshape", "Dropout") or node.args.get("function") == "log":
            logarithm |= node.op == "Unary"
            end = node.inputs[0]
        else:
            break
    return kept, output
