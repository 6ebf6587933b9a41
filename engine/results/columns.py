"""What each per-image column means, for menus, tooltips and the manual."""

from dataclasses import dataclass

import numpy as np

Columns = dict[str, np.ndarray]
SOURCE_PREFIX = "source_"  # of the columns that came with the imported images


@dataclass(frozen=True)
class Column:
    label: str
    help: str = ""
    holds_class: bool = False
    is_share: bool = False  # from 0 to 1, and shown as a percentage
    yes_or_no: bool = False  # seen from the values: joining sets may turn truths into numbers


_KNOWN: dict[str, Column] = {}


def declare_column(
    name: str, label: str, help: str, *, holds_class: bool = False, is_share: bool = False
) -> None:
    _KNOWN[name] = Column(label, help, holds_class, is_share)


def column_about(name: str) -> Column:
    origin = "It came with the imported images." if name.startswith(SOURCE_PREFIX) else ""
    return _KNOWN.get(name, Column(name.replace("_", " ").capitalize(), origin))


def join_columns(parts: list[Columns]) -> Columns:
    """Stack tables. Where one lacks a column, numbers become NaN and text becomes empty."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        model = next(part[name] for part in parts if name in part)
        blank = "" if model.dtype.kind == "U" else np.nan
        joined[name] = np.concatenate(
            [
                part[name]
                if name in part and part[name].shape[1:] == model.shape[1:]
                else np.full((len(next(iter(part.values()))), *model.shape[1:]), blank)
                for part in parts
            ]
        )
    return joined


declare_column("set", "Set", "The image set that this image belongs to.")
declare_column("source", "Image number", "The position of its original in the imported images.")
declare_column("label", "True class", "The class that the image really shows.", holds_class=True)
declare_column("prediction", "Prediction", "The class that the model answers.", holds_class=True)
declare_column("correct", "Correct", "Whether the model answers the true class.")
declare_column(
    "confidence", "Confidence", "The probability that the model gives its answer.", is_share=True
)
