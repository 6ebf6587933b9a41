"""Exports the detectors that `benchmarks.photo_methods` has run, and tries them in ONNX Runtime.

Each file judges every image of its run. Time is processor time, on one thread.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.photo_methods import ROWS
from benchmarks.photo_models import ANTS_BEES
from benchmarks.publishing import publish
from fissure.engine.app.export.runs import export_run
from fissure.engine.core.progress import finish
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.project.project import Project

TIMED = 20


def outputs_and_seconds(path: Path, images: np.ndarray) -> tuple[np.ndarray, float]:
    """The file's last output, one image at a time, and the seconds for each."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    name, start = session.get_inputs()[0].name, time.process_time()
    found = [session.run(None, {name: image[None]})[-1] for image in images]
    return np.concatenate(found), (time.process_time() - start) / len(images)


def measured(name: str, results: Path) -> str:
    project, path = Project.open(results / f"{name}.h5", read_only=True), results / f"{name}.onnx"
    run = project.ids("runs")[0]
    print(*finish(export_run(project, run, path)))
    sets = [project.stage_images(SetRef(shown.key)) for shown in project.result(run).sets]
    images = np.concatenate([one.images() for one in sets])
    expected = np.concatenate([one["flagged"] for one in sets])
    flagged, seconds = outputs_and_seconds(path, images)
    plain = outputs_and_seconds(results / ANTS_BEES[0], images[:TIMED])[1]
    size = path.stat().st_size / (results / ANTS_BEES[0]).stat().st_size
    same = f"{(flagged == expected).sum()} of {len(images)}, with {expected.sum()} flagged"
    return f"| {ROWS[name].title} | {same} | {seconds / plain:.1f}× | {size:.2f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="that benchmark's folder")
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    given = parser.parse_args()
    lines = ["| Detector | Same flag as the run | Time | Size |", "|---|---|---|---|"]
    for name, row in ROWS.items():
        if method_named(row.method).guard and (given.results / f"{name}.json").exists():
            lines.append(measured(name, given.results))
    print(text := "\n".join(lines))
    if given.publish:
        publish("photo-methods.md", "guarded models", text)


if __name__ == "__main__":
    main()
