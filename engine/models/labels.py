"""Which of a model's outputs each class of the data is."""

from collections.abc import Mapping

import numpy as np

from fissure.engine.data.info import DataInfo
from fissure.engine.errors import UserError


def map_classes(data: DataInfo, outputs: int, known: Mapping[str, int]) -> dict[str, int]:
    """`known`, with an output added for each class of `data` that it lacks."""
    names = data.class_names
    if data.numbered:
        found = {name: position for position, name in enumerate(names)}
    elif all(name.isdecimal() for name in names):
        found = {name: int(name) for name in names}
    elif len(names) == outputs or all(name in known for name in names):
        found = {name: position for position, name in enumerate(names)}
    else:
        raise UserError(
            f"The model predicts {outputs} classes, and {data.name} has {len(names)}.",
            "Choose the images that this model was made for, or name each folder with the number "
            "of its class.",
        )
    mapping = found | dict(known)
    if (needed := max(mapping.values()) + 1) > outputs:
        raise UserError(
            f"The model predicts {outputs} classes, and the labels of {data.name} need {needed}.",
            "Choose the images that this model was made for.",
        )
    return mapping


def as_outputs(labels: np.ndarray, data: DataInfo, mapping: Mapping[str, int]) -> np.ndarray:
    return np.array([mapping[name] for name in data.class_names], dtype=np.int64)[labels]


def output_names(outputs: int, mapping: Mapping[str, int]) -> tuple[str, ...]:
    named = {output: name for name, output in reversed(list(mapping.items()))}
    return tuple(named.get(output, str(output)) for output in range(outputs))
