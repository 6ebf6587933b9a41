"""The rectangle that covers a part of an image, and the setting that stands for it."""

import re

from fissure.engine.core.errors import UserError
from fissure.engine.jobs.params import parse_number

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the image


def box_text(box: Box) -> str:
    return ",".join(f"{round(abs(edge), 3):g}" for edge in box)


def parse_box(text: str) -> Box:
    match [parse_number(part) for part in re.split(r"[,;\s]+", text.strip("()[] "))]:
        case [float(left), float(top), float(right), float(bottom)]:
            if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
                return left, top, right, bottom
    raise UserError(
        f"{text!r} is no part to cover.",
        "Give its left, top, right and bottom, each from 0 to 1, such as 0.2,0.2,0.6,0.7.",
    )
