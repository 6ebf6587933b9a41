"""Runs each method with its defaults on the ants and bees, and says how long and how well.

Time is processor time, in passes: one is what plain PyTorch takes to score the 200 photos. Each
method runs in a process and a project of its own, and is kept in --results, so a stopped benchmark
resumes. To add a method, add a row to ROWS.

With --share, a method gets that share of the photos, and of each count of photos in its settings.
The time that it spends on them one by one is scaled up, and the rest is counted once.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.photo_generators import GENERATORS
from benchmarks.photo_models import ANTS_BEES, PASS, marked, one_pass
from benchmarks.publishing import machine, publish
from benchmarks.subjects import DATA
from fissure.engine import catalogue
from fissure.engine.app.setup.request import Request, first_inputs, set_up
from fissure.engine.core.progress import Work, finish
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.info import ModelOptions
from fissure.engine.models.pipelines import with_preset
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Gist, Note

Summary = dict[str, Any]
CPU = torch.device("cpu")
READY = "ready"
MOST_PASSES, MOST_PASSES_TO_FIRST = 100, 10
LEAST_AUROC = 0.9
COUNTS_OF_PHOTOS = ("attack_images", "knowing_images", "attacked", "images", "confident_images")


@dataclass(frozen=True)
class Row:
    method: str
    quality: Callable[[Summary], tuple[str, bool]]  # in words, and whether it meets its aim
    settings: dict[str, object] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return " ".join([f"`{self.method}`", *(f"`{k}={v}`" for k, v in self.settings.items())])


def _interval(bounds: list[float]) -> str:
    return f"({bounds[0]:.2f}–{bounds[1]:.2f})"


def doubt(summary: Summary) -> tuple[str, bool]:
    wrong = summary["sets"][1]
    area, bounds = wrong["auroc"]["vro"], wrong["auroc_interval"]["vro"]
    text = f"VRO tells the {wrong['images']} errors in {summary['images']} photos with AUROC"
    return f"{text} {area:.2f} {_interval(bounds)}", bounds[0] > 0.5


def ordering(summary: Summary) -> tuple[str, bool]:
    text = f"APFD {summary['apfd']:.2f} {_interval(summary['apfd_interval'])}"
    text += f" for {summary['mistakes']} errors in {summary['images']} photos"
    return text, summary["apfd_interval"][0] > 0.5


def orderings(summary: Summary) -> tuple[str, bool]:
    found = summary["faults"]["vulnerable"]
    return f"{len(summary['orderings'])} orders, on {found} photos that a patch changes", True


def coverage(summary: Summary) -> tuple[str, bool]:
    return f"{summary['images']} photos", True


def detection(summary: Summary) -> tuple[str, bool]:
    sets, knowing = summary["sets"], summary["knowing"]
    areas = ", ".join(
        f"{one['name']} {one['auroc']:.2f} {_interval(one['auroc_interval'])}"
        for one in sets
        if one["adversarial"]
    )
    text = f"AUROC: {areas}. False alarms {summary['false_alarm_rate']:.0%} of {summary['benign']}."
    if knowing is None:
        return text, True
    text += f" The adaptive attack gets through on {knowing['evasion_rate']:.0%}"
    return f"{text} {_interval(knowing['evasion_rate_interval'])}.", True


def mutation_detection(summary: Summary) -> tuple[str, bool]:
    areas = {one["name"]: one["auroc"] or 0 for one in summary["sets"]}
    return detection(summary)[0], min(areas["DeepFool"], areas["C&W"]) >= LEAST_AUROC


def mutants(summary: Summary) -> tuple[str, bool]:
    return f"{summary['mutants']} kept of {summary['tried']}", summary["suggested_rate"] is None


def attack(summary: Summary) -> tuple[str, bool]:
    right = round(summary["clean_accuracy"] * summary["images"])
    text = f"Fools it on {round(summary['success_rate'] * right)} of {right}"
    if median := summary.get("median_distance"):
        text += f", by a median change of {median:.2g}"
    if values := summary.get("median_values_changed"):
        text += f", by a median of {values:g} values"
    return text, True


def defence(summary: Summary) -> tuple[str, bool]:
    old, new = (f"{one['clean_accuracy']:.0%}" for one in (summary["original"], summary))
    return f"Clean {new} (was {old}); {summary['robust_accuracy']:.0%} under a fresh attack", True


def matrix(summary: Summary) -> tuple[str, bool]:
    knowing = [one["knowing"] for one in summary["defences"].values()]
    best = max(knowing, key=lambda one: one["handled"])
    text = f"Of {len(knowing) - 1} defences, the best stops the adaptive attack on"
    return f"{text} {best['handled']} of {best['images']}", not summary["left_out"]


def unrated(summary: Summary) -> tuple[str, bool]:
    return "", True


ATTACKS = ("worst-case", "autoattack", "apgd", "pgd", "bim", "fgsm", "fmn", "deepfool", "cw", "fab")
ATTACKS += ("jsma", "square", "substitute", "patch")
SMALLEST: dict[str, object] = {"mode": "smallest"}
NEAR_ATTACKS_ALONE = {"attacks": "deepfool,cw", "baselines": "false", "knowing_images": 0}
DEFENCES = ("input-transformation", "pixel-deflection", "label-smoothing", "distillation")
ROWS = {
    **{name: Row(name, unrated) for name in ("accuracy", "data-check", "slices", "corruptions")},
    **{name: Row(name, attack) for name in ATTACKS},
    **{f"{name}-smallest": Row(name, attack, SMALLEST) for name in ("pgd", "fgsm", "substitute")},
    "uncertainty": Row("uncertainty", doubt),
    "prioritise": Row("prioritise", ordering),
    "prioritise-vro": Row("prioritise", ordering, {"by": "vro", "calibration": "include"}),
    "prioritise-evaluation": Row("prioritise-evaluation", orderings),
    "select": Row("select", unrated),
    "coverage": Row("coverage", coverage),
    "mutants": Row("mutants", mutants),
    "mutation-detect": Row("mutation-detect", mutation_detection),
    "mutation-detect-near": Row("mutation-detect", mutation_detection, NEAR_ATTACKS_ALONE),
    "feature-squeezing": Row("feature-squeezing", detection),
    "binary-classifier": Row("binary-classifier", detection),
    "combined-detect": Row("combined-detect", detection),
    **{name: Row(name, defence) for name in DEFENCES},
    **{name: Row(name, defence) for name in ("retrain", "adversarial-training", "robot")},
    **{name: Row(name, unrated) for name in ("retrain-groups", "train")},
    "retrain-mixup": Row("retrain", defence, {"mixup": True}),
    "defence-matrix": Row("defence-matrix", matrix),
    **{name: Row(name, quality) for name, quality in GENERATORS.items()},
}


def set_up_project(results: Path) -> dict[str, Any]:
    (results / f"{READY}.h5").unlink(missing_ok=True)
    project, photos = Project.open(results / f"{READY}.h5"), DATA / "ants-bees"
    options = with_preset(ModelOptions(preset="torchvision"))
    request = Request(results / ANTS_BEES[0], photos / "photos", photos / "train", options)
    inputs = finish(set_up(project, request, Inputs(), CPU))
    finish(project.save())
    project.records.close()
    return {"data": inputs.data}


class ScaledClock:
    """Processor time, in which each finished stage on evaluation photos counts `scale` times."""

    def __init__(self, scale: float) -> None:
        self._scale, self._start = scale, time.process_time()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._start

    def timing(self, per_image: Callable[..., Work[Any]]) -> Callable[..., Work[Any]]:
        def timed(job: Job, stage: str, images: ImageSet, *given: Any, **named: Any) -> Work[Any]:
            began = time.process_time()
            found = yield from per_image(job, stage, images, *given, **named)
            if job.inputs.seeds == "evaluation" and images.data == job.inputs.data:
                self._start -= (self._scale - 1) * (time.process_time() - began)
            return found

        return timed


def on_a_share(project: Project, row: Row, share: float) -> tuple[dict[str, object], Inputs]:
    """Counts are rounded up, so that scaling errs towards a longer time."""
    inputs, method = first_inputs(project), catalogue.method_named(row.method)
    if share == 1:
        return row.settings, inputs
    assert inputs.data
    chosen = vars(runner.checked(project, method, row.settings, inputs)[0])
    photos = len(project.data_info(inputs.data).rows("evaluation"))
    counts = {
        k: math.ceil(share * min(chosen[k], photos)) for k in COUNTS_OF_PHOTOS if chosen.get(k)
    }
    return row.settings | counts, replace(inputs, sample=math.ceil(share * photos))


def measure(name: str, results: Path, share: float = 1) -> dict[str, Any]:
    row, path = ROWS[name], shutil.copy(results / f"{READY}.h5", results / f"{name}.h5")
    project, first = Project.open(Path(path)), np.inf
    settings, inputs = on_a_share(project, row, share)
    clock = ScaledClock(1 / share)
    with mock.patch.object(Job, "per_image", clock.timing(Job.per_image)):
        run = runner.start(project, row.method, settings, inputs)
        for progress in runner.execute(project, run, CPU):
            blocks = project.result(run).blocks if progress.refreshed else ()
            if any(not isinstance(block, Note | Gist) for block in blocks):
                first = min(first, clock.seconds)
    seconds, summary = clock.seconds, project.result(run).summary
    finish(project.save())
    project.records.close()
    found = {"seconds": seconds, "first": min(first, seconds), "summary": summary}
    return found | {"sample": inputs.sample}


def table(found: dict[str, dict[str, Any]], pass_seconds: float) -> tuple[str, bool]:
    lines = [
        "| Method | Passes | To first results | Scaled from | Quality |",
        "|---|---|---|---|---|",
    ]
    all_met = True
    for name, one in found.items():
        row = ROWS[name]
        passes, first = one["seconds"] / pass_seconds, one["first"] / pass_seconds
        cells = [
            (f"{passes:.1f}", passes <= MOST_PASSES),
            (f"{first:.1f}", first <= MOST_PASSES_TO_FIRST),
            (f"{one['sample']} photos" if one.get("sample") else "", True),
            row.quality(one["summary"]),
        ]
        all_met &= all(met for _, met in cells)
        lines.append(f"| {row.title} | {' | '.join(marked(*cell) for cell in cells)} |")
    lines += ["", f"One pass took {pass_seconds:.1f} processor seconds ({machine()})."]
    return "\n".join(lines), all_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ROWS)}; all if none are given")
    parser.add_argument("--results", type=Path, required=True, help="a folder to keep them in")
    parser.add_argument("--share", type=float, default=1, help="of the photos, for a quick figure")
    parser.add_argument("--as-kept", action="store_true", help="leave out what is not measured yet")
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    if name := given.measure:
        preparing = {PASS: one_pass, READY: set_up_project}.get(name)
        found = preparing(given.results) if preparing else measure(name, given.results, given.share)
        (given.results / f"{name}.json").write_text(json.dumps(found))
        return

    def kept(name: str) -> dict[str, Any]:
        if not (path := given.results / f"{name}.json").exists():
            child = [sys.executable, "-m", __spec__.name, "--results", str(given.results)]
            subprocess.run([*child, "--share", str(given.share), "--measure", name], check=True)
            print(f"Measured {name}", file=sys.stderr)
        return json.loads(path.read_text())

    pass_seconds = kept(PASS)["seconds"]
    kept(READY)
    names = given.names or list(ROWS)
    if given.as_kept:
        names = [name for name in names if (given.results / f"{name}.json").exists()]
    text, met = table({name: kept(name) for name in names}, pass_seconds)
    if missing := [row.title for name, row in ROWS.items() if name not in names and given.as_kept]:
        text += f"\n\nNot measured: {', '.join(missing)}."
    print(text)
    if given.publish:
        publish("photo-methods.md", "photo methods", text)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
