"""Sets each attack's defaults for a costly model beside a far longer search, on a few photos.

It needs the folder of `benchmarks.photo_methods`, and keeps each row there.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.photo_methods import CPU, READY
from benchmarks.publishing import publish
from fissure.engine.app.setup.request import first_inputs
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.project.project import Project

PHOTOS = 4
# What both runs share, what makes the long one, and the column that is the size of a change.
ATTACKS: dict[str, tuple[dict[str, object], dict[str, object], str]] = {
    "cw": ({}, {"rounds": 3, "steps": 100, "constant": 0.1}, "distance"),
    "jsma": ({}, {"growth": 0}, "values_changed"),
    "fmn": ({"norm": "l2"}, {"steps": 100}, "distance"),
    "fab": ({}, {"steps": 100}, "distance"),
    "fgsm": ({"mode": "smallest"}, {"scan": "fine"}, "distance"),
}


def sizes_and_seconds(
    project: Project, name: str, settings: dict[str, object], column: str
) -> tuple[np.ndarray, float]:
    """The size is not a number where the attack failed, or had nothing to do."""
    start = time.process_time()
    run = runner.start(project, name, settings, replace(first_inputs(project), sample=PHOTOS))
    finish(runner.execute(project, run, CPU))
    images = project.stage_images(project.sets_of(run)[0])
    fooled = images["success"] & (images["distance"] > 0)
    return np.where(fooled, images[column], np.nan), time.process_time() - start


def measured(name: str, results: Path) -> str:
    shared, longer, column = ATTACKS[name]
    project = Project.open(results / f"{READY}.h5", read_only=True).scratch()
    short, quick = sizes_and_seconds(project, name, shared, column)
    long, slow = sizes_and_seconds(project, name, shared | longer, column)
    ratios = short / long
    cells = (
        " ".join([f"`{name}`", *(f"`{key}={value}`" for key, value in shared.items())]),
        " ".join(f"`{key}={value}`" for key, value in longer.items()),
        f"{np.isfinite(short).sum()} against {np.isfinite(long).sum()}",
        f"{np.nanmedian(ratios):.2f} ({np.nanmin(ratios):.2f} to {np.nanmax(ratios):.2f})",
        f"{quick / slow:.2f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="that benchmark's folder")
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    given = parser.parse_args()
    lines = [
        f"| Attack | Against | Fooled, of {PHOTOS} | Size of change | Time |",
        "|---" * 5 + "|",
    ]
    for name in ATTACKS:
        if not (path := given.results / f"{name}-short-cut.md").exists():
            path.write_text(measured(name, given.results), "utf-8")
        lines.append(path.read_text("utf-8"))
    print(text := "\n".join(lines))
    if given.publish:
        publish("photo-methods.md", "attack short cuts", text)


if __name__ == "__main__":
    main()
