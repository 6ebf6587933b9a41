"""What `check` says about each guess: its question, and the readings to choose between."""

from collections.abc import Mapping, Sequence
from typing import Any

from fissure.cli.printing import aligned
from fissure.engine.core.wording import percent
from fissure.engine.models.guesses import Guess, ScoredReading
from fissure.engine.models.info import ModelOptions, Topic
from fissure.engine.results.blocks import Cell, Table


def guess_json(guess: Guess, readings: Sequence[ScoredReading]) -> dict[str, Any]:
    return {
        "topic": guess.topic,
        "reading": guess.reading,
        "prevents_pass": guess.prevents_pass,
        "question": guess.question,
        "readings": [
            {
                "name": reading.name,
                "detail": reading.detail,
                "flags": _flags(reading.options),
                "in_use": reading.in_use,
                "images": reading.tried,
                "accuracy": reading.accuracy if reading.tried else None,
            }
            for reading in readings
        ],
    }


def guess_lines(
    guesses: Sequence[Guess], readings: Mapping[Topic, Sequence[ScoredReading]]
) -> list[str]:
    lines = []
    for guess in guesses:
        weight = "An audit cannot pass until you state" if guess.prevents_pass else "You can state"
        lines += ["", f"{weight} {guess.subject} ({guess.flags}). Ask the model's maker:"]
        lines.append(f"  {guess.question}")
        if rows := tuple(map(_row, readings.get(guess.topic, ()))):
            table = Table("", "", ("Reading", "Accuracy", "To state it"), rows)
            lines += ["", *(f"  {line}" for line in aligned(table))]
    if guesses and not readings:
        lines += ["", "Add --readings to see how each other reading scores."]
    return lines


def _row(reading: ScoredReading) -> tuple[Cell, ...]:
    name = f"{reading.name} (in use)" if reading.in_use else reading.name
    score = f"{percent(reading.accuracy)} of {reading.tried:,}" if reading.tried else "no labels"
    how = " ".join(_flags(reading.options)) or f"--classes FILE, where {reading.detail}"
    return Cell(name), Cell(score), Cell(how)


def _flags(options: ModelOptions) -> list[str]:
    """The flags that state a reading. A class order has none, since it takes a file."""
    if options.framing:
        mode, kept = options.framing.mode, options.framing.crop_fraction
        detail = f"{kept:g}" if mode == "crop" else ",".join(map(str, options.framing.fill))
        return ["--resize", mode if mode == "stretch" else f"{mode}:{detail}"]
    if options.filter:
        return ["--filter", options.filter]
    if not (options.mean and options.std):
        return []
    mean, std = (",".join(f"{value:g}" for value in one) for one in (options.mean, options.std))
    scaling = ["--scale", f"{options.scale:g}", "--mean", mean, "--std", std]
    return [*scaling, "--channels", "bgr"] if options.channels == "bgr" else scaling
