"""The everyday changes of a try, done to an image and put into words."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fissure.engine.methods.ask.cover import Box
from fissure.engine.methods.ask.params import AskParams
from fissure.engine.methods.corruptions import damage
from fissure.engine.methods.corruptions.damage import Chance
from fissure.engine.methods.corruptions.kinds import NAMED, applicable, on_the_grid
from fissure.engine.models.info import ModelInfo


def changed(image: Tensor, params: AskParams, chance: Chance, model: ModelInfo) -> Tensor:
    """In the order in which they befall a photo: the camera's pose, its lens, then its sensor."""
    if not replace(params, epsilon=0).changes_anything:
        return image
    if params.rotation:
        clockwise = replace(chance, uniform=torch.zeros_like(chance.uniform))
        image = damage.rotation(image, params.rotation, clockwise)
    if params.blur:
        image = damage.blur(image, params.blur, chance)
    if params.light != 1:
        exposure = damage.low_light if params.light < 1 else damage.over_exposure
        image = exposure(image.clamp(0, 1), params.light, chance)
    if params.noise:
        image = damage.noise(image, params.noise, chance)
    for kind in _other_kinds(params, model):
        image = NAMED[kind].apply(image.clamp(0, 1), params.damage_severity, chance)
    if box := params.box:
        image = _covered(image.clamp(0, 1), box)
    return on_the_grid(image)


def _other_kinds(params: AskParams, model: ModelInfo) -> tuple[str, ...]:
    return applicable(params.kinds, model) if params.kinds else ()


def _covered(image: Tensor, box: Box) -> Tensor:
    """With the image's mean colour, as the corruption `occlusion` covers."""

    def span(start: float, end: float, side: int) -> slice:
        first = min(round(start * side), side - 1)
        return slice(first, max(round(end * side), first + 1))

    (left, top, right, bottom), (height, width) = box, image.shape[2:]
    covered = image.clone()
    colour = image.mean((2, 3), keepdim=True)
    covered[:, :, span(top, bottom, height), span(left, right, width)] = colour
    return covered


def damage_words(kind: str, severity: int, model: ModelInfo) -> str:
    return f"{NAMED[kind].noun} ({NAMED[kind].text(severity, min(model.input_shape[1:]))})"


def change_words(params: AskParams, model: ModelInfo) -> list[str]:
    """Each change as a phrase that can follow "with"."""
    words = []
    if params.blur:
        words.append(f"a blur of {params.blur:g} px")
    if params.light < 1:
        words.append(f"{100 * params.light:.3g}% of the light")
    elif params.light > 1:
        words.append(f"{params.light:.3g} times the light")
    if params.noise:
        words.append(f"{100 * params.noise:.3g}% noise")
    if params.rotation:
        way = "clockwise" if params.rotation > 0 else "anticlockwise"
        words.append(f"a turn of {abs(params.rotation):g}° {way}")
    words += [
        damage_words(kind, params.damage_severity, model) for kind in _other_kinds(params, model)
    ]
    if box := params.box:
        left, top, right, bottom = box
        words.append(f"{math.ceil(round(100 * (right - left) * (bottom - top), 6))}% covered")
    if params.levels:
        words.append(f"a quick attack of {params.levels}/255")
    return words
