"""Sets the generators' short cuts beside the full methods, on a few seeds of a costly model.

The project is only read. `benchmarks.photo_methods` and `benchmarks.papers` leave suitable ones.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr

from benchmarks.photo_methods import CPU
from benchmarks.publishing import machine, publish
from benchmarks.short_cuts import completed
from fissure.engine.app.setup.request import first_inputs
from fissure.engine.core.progress import finish
from fissure.engine.jobs.context import Job
from fissure.engine.methods.generation.fuzzers.base import normalised
from fissure.engine.methods.generation.fuzzers.fol_fuzz import (
    ascent,
    first_order_ascent,
    has_second_derivative,
)
from fissure.engine.methods.generation.kuk.report import CASES, DROPOUTS
from fissure.engine.methods.uncertainty.mc_dropout import (
    DropoutConfig,
    DropoutSampler,
    choose_dropout,
)
from fissure.engine.project.project import Project

Line = tuple[str, str, str]
BRED, FUZZED, WHOLE_PASSES, FULL_CONFIRMATION = 3, 16, 50, 1000


class Trials:
    def __init__(self, path: Path) -> None:
        self.project = Project.open(path, read_only=True).scratch()

    def run(self, method: str, **settings: object) -> tuple[Job, dict[str, Any]]:
        run = completed(self.project, method, settings, first_inputs(self.project))
        return Job(self.project, self.project.run_info(run), CPU), self.project.result(run).summary

    def kuk(self) -> Iterator[Line]:
        job, grid = self.run("kuk", most_seeds=BRED)
        same = ("most_seeds", "population", "generations", "passes")
        pixels = self.run("kuk", grid=0, **{key: job.run.params[key] for key in same})[1]
        text = f"{grid['confirmed']} of {grid['targets']} targets confirmed, against "
        yield "A grid of genes", "Pixels, at the same size", f"{text}{pixels['confirmed']}"
        yield from self._measured_again(job, "Genetic")
        yield from self._measured_again(self.run("kuk-gradient", most_seeds=BRED)[0], "Gradient")

    def _measured_again(self, job: Job, search: str) -> Iterator[Line]:
        cases, dropouts = job.stage(CASES), job.kept_as(DROPOUTS, DropoutConfig)
        assert cases and dropouts
        whole = finish(choose_dropout(job, "throughout", target_vro=dropouts.target_vro))
        for short_cut, full, config, passes in (
            ("200 passes to confirm", f"{FULL_CONFIRMATION:,}", dropouts, FULL_CONFIRMATION),
            ("last-block dropout", f"Throughout, {WHOLE_PASSES} passes", whole, WHOLE_PASSES),
        ):
            sampler, images = DropoutSampler(job.model, config), job.tensors(cases)[0]
            again = finish(sampler.measure(images, passes, job.draws(range(len(images)), "again")))
            kept = int((again["pattern"] == cases["pattern"]).sum())
            rho = spearmanr(again["vro"], cases["vro"]).statistic
            text = f"{kept} of {len(cases)} cases keep their pattern; Spearman's ρ of VRO {rho:.2f}"
            yield f"{search} search, {short_cut}", full, text

    def fuzzers(self) -> Iterator[Line]:
        for method, short_cut, full, change in (
            ("fol-fuzz", "first-order steps", "Second order", {"second_order": True}),
            ("fol-fuzz", "normalised steps", "Raw steps", {"step_rule": "raw"}),
            ("deepxplore", "normalised steps", "Raw steps", {"step_rule": "raw"}),
            ("tensorfuzz", "noise on a grid", "Pixels", {"grid": 0}),
        ):
            job, quick = self.run(method, most_seeds=FUZZED)
            other = self.run(method, most_seeds=FUZZED, **change)[1]
            text = f"{quick['seeds_broken']} of {quick['seeds']} seeds broken, against "
            text += str(other["seeds_broken"])
            if "second_order" in change:
                text += f"; median cosine of the two steps {_cosine(job):.2f}"
            yield f"`{method}`, {short_cut}", full, text


def _cosine(job: Job) -> float:
    images, labels = job.tensors(job.seeds.head(FUZZED))
    logits = job.model.logits(images)
    right, others = logits.argmax(1) == labels, logits.scatter(1, labels[:, None], -torch.inf)
    rivals = others.topk(min(job.run.params["top_classes"], job.info.classes) - 1).indices
    given = job.model, images[right], labels[right], rivals[right]
    exact = has_second_derivative(job.model, images[:1], labels[:1])
    full, quick = ascent(*given, weight=1, exact=exact, lifted=True), first_order_ascent(*given)
    return float(np.median((normalised(full[2]) * normalised(quick[2])).mean((1, 2, 3))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    given = parser.parse_args()
    trials, lines = Trials(given.project), ["| Short cut | Against | Outcome |", "|---|---|---|"]
    for trial in (trials.fuzzers, trials.kuk):
        for line in trial():
            lines.append(f"| {' | '.join(line)} |")
            print(lines[-1], flush=True)
    if given.publish:
        publish("generation.md", "short cuts", "\n".join([*lines, "", f"<sub>{machine()}</sub>"]))


if __name__ == "__main__":
    main()
