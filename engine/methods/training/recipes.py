"""How each architecture is trained, after the paper or the code that it comes from."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from fissure.engine.data.shapes import is_large
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.info import ModelInfo

Optimiser = Literal["adam", "sgd", "momentum", "nesterov"]
Augment = Literal["none", "shift", "flip-shift", "flip-shift-rotate"]
Schedule = Literal["short", "paper"]

USUAL_REPEATS: dict[Schedule, int] = {"short": 2, "paper": 1}  # of each case, in an epoch


class TrainingRecipe(Struct, frozen=True):
    optimiser: Optimiser
    learning_rate: float
    batch_size: int
    epochs: int
    weight_decay: float = 0.0
    augment: Augment = "none"
    decay: tuple[tuple[float, float], ...] = ()  # from this share of training on, this factor
    peak: float | None = None  # one cycle: the rate rises from 0 until this share, then falls to 0
    beta2: float = field(name="memory", default=0.999)  # of Adam
    # The first layer's learning rate, as a multiple of the others'.
    first_layer_scale: float = field(name="first_layer", default=1.0)
    seconds: float | None = None  # the schedule hurries, if it must, to end within this time
    trained_from: int = 0  # the value of the graph up to which the weights stay
    trained_up_to: int | None = None  # the value of the graph after which the weights stay
    from_last_block: bool = False  # the backbone stays, so no gradient goes through it
    relative_rate: bool = False  # the learning rate is a share of the size of each layer's weights
    fixed_statistics: bool = False  # BatchNorm keeps its own, and dropout is off

    def rate_over(self, start: float, end: float) -> float:
        """The learning rate of the step that lies between these two shares of the training."""
        if self.peak:
            middle = (start + end) / 2
            return self.learning_rate * min(middle / self.peak, (1 - middle) / (1 - self.peak))
        factors = [factor for since, factor in self.decay if start >= since]
        return self.learning_rate * (factors[-1] if factors else 1)


_MATCHING_RATE, _LAYERS_OF_RESNET18 = 0.003, 21
_TENFOLD = ((0.5, 0.1), (0.75, 0.01), (0.9, 0.001))
_ADAM = TrainingRecipe("adam", learning_rate=0.001, batch_size=64, epochs=10)
_DEEP = replace(_ADAM, epochs=60, weight_decay=1e-4, augment="flip-shift", decay=_TENFOLD)
_RECIPES = {
    "lenet5": _ADAM,
    "nin": TrainingRecipe(
        "nesterov",
        learning_rate=0.01,
        batch_size=128,
        epochs=200,
        weight_decay=1e-4,
        augment="flip-shift",
        decay=((0.4, 0.5), (0.7, 0.1)),
    ),
    "resnet20": replace(_DEEP, epochs=100, weight_decay=2e-4, augment="flip-shift-rotate"),
    "mobilenet": _DEEP,
    "googlenet": _DEEP,
    "net1": TrainingRecipe("momentum", learning_rate=0.01, batch_size=512, epochs=60),
}
_NET1_GREY = TrainingRecipe("sgd", learning_rate=0.1, batch_size=512, epochs=20)


def usual_recipe(architecture: str, grey: bool) -> TrainingRecipe:
    family = architecture.partition("-")[0]
    recipe = _NET1_GREY if family == "net1" and grey else _RECIPES[family]
    # Grey images are often digits or letters, which a mirror would spoil.
    return replace(recipe, augment="shift") if grey and recipe.augment != "none" else recipe


def fine_tuning_recipe(model: ModelInfo) -> TrainingRecipe:
    """Goes on from trained weights of any architecture, as RobOT's code does."""
    channels, height, width = model.input_shape
    if is_large(max(height, width)):
        return replace(_ADAM, learning_rate=0.00003, batch_size=16, epochs=3, augment="shift")
    if channels == 1:
        return _ADAM
    # No flips: nothing says that a mirror keeps the class, and for digits or signs it does not.
    return replace(_ADAM, learning_rate=0.0001, augment="shift", decay=((0.625, 0.1),))


def retraining_recipe(model: ModelInfo, schedule: Schedule | None) -> TrainingRecipe:
    """Fine-tunes with added cases: as in RobOT's code, or in one short cycle."""
    paper = fine_tuning_recipe(model)
    if schedule != "short":
        return paper
    # A model for photos forgets at a higher rate, as it is retrained on so few.
    rate = paper.learning_rate * (1 if is_large(model.image_side) else 4)
    size = 2 * paper.batch_size
    return replace(paper, epochs=2, learning_rate=rate, batch_size=size, peak=0.2)


def adversarial_recipe(model: ModelInfo) -> TrainingRecipe:
    """Adversarial training has further to go than fine-tuning, so its learning rate is higher."""
    usual = replace(fine_tuning_recipe(model), decay=(), peak=0.1, beta2=0.99)
    if is_large(max(model.input_shape[1:])):
        return replace(usual, learning_rate=0.0001)
    if model.input_shape[0] == 1:
        return replace(usual, learning_rate=0.002, batch_size=48, epochs=5)
    return replace(usual, learning_rate=0.001)


def matching_recipe(model: ModelInfo) -> TrainingRecipe:
    """For matching the original's features under attack. Small batches suit few photos."""
    usual = replace(adversarial_recipe(model), relative_rate=True, fixed_statistics=True)
    if is_large(max(model.input_shape[1:])):
        usual = replace(usual, batch_size=8, epochs=4)
    return replace(usual, learning_rate=_MATCHING_RATE)


def matching_rate(model: Classifier) -> float:
    """The changes of all layers add up, so a network deeper than ResNet-18 gets less in each."""
    layers = sum(node.op in ("Conv2d", "Linear") for node in model.graph.wiring)
    return round(_MATCHING_RATE * min(_LAYERS_OF_RESNET18 / max(layers, 1), 1), 5)


def band_recipe(model: ModelInfo) -> TrainingRecipe:
    """Behind a band of greys, a step costs a fifth as much, and bears a higher rate."""
    usual = adversarial_recipe(model)
    if model.input_shape[0] != 1 or is_large(max(model.input_shape[1:])):
        return usual
    return replace(usual, learning_rate=0.004, batch_size=64, epochs=10)
