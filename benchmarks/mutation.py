"""Mutation detection against the figures of Wang et al., and its speed.

`timing` starts afresh, and wants an idle machine. The other modes keep their runs in projects in
benchmarks/.cache, so they resume. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, get_args

import numpy as np
import torch
from msgspec.structs import replace
from torch.nn import functional as F

from benchmarks.subjects import DATA, SUBJECTS, cifar10, mnist
from fissure.engine import catalogue
from fissure.engine.app.demo import DEMO
from fissure.engine.app.setup.request import Request, set_up
from fissure.engine.core.progress import finish, within
from fissure.engine.data.imageset import ImageSet
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import build
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.detection.mutation.baselines import BASELINES
from fissure.engine.methods.detection.mutation.detector import mutation_detector
from fissure.engine.methods.detection.mutation.operators import Operator
from fissure.engine.methods.detection.mutation.pool import PoolWish
from fissure.engine.methods.uncertainty.metrics import pcs
from fissure.engine.models.info import ModelOptions
from fissure.engine.project.project import Project
from fissure.engine.results.stats import Rate, auroc, auroc_interval

CPU = torch.device("cpu")
CACHE = Path(__file__).parent / ".cache"
MNIST = Request(DEMO.model, DATA / "mnist", DEMO.train_data, DEMO.options)
ALLOWED_SHORTFALL = 0.03
MUTANTS = 500
FGSM, EPSILON = "FGSM, ε = 0.108", 0.108  # the authors' 0.35 applies to standardised images

# The method, its seeds, its settings, and the paper's AUROC for NAI in Table V.
ATTACKS: dict[str, tuple[str, int, dict[str, Any], float | None]] = {
    FGSM: ("fgsm", 1000, {"epsilon": EPSILON}, None),
    "FGSM, ε = 0.35": ("fgsm", 300, {"epsilon": 0.35}, None),
    "JSMA": ("jsma", 300, {"gamma": 0.12}, 0.9965),
    # A tenth of the paper's 10,000 steps, each ten times as long.
    "C&W": ("cw", 500, {"constant": 0.6, "rounds": 1, "learning_rate": 0.01}, 0.9576),
    "DeepFool": ("deepfool", 300, {}, 0.9881),
    "PGD-40, ε = 0.3": ("pgd", 300, {"epsilon": 0.3, "steps": 40, "retire": False}, None),
}
AUTHORS_FGSM, WRONGLY_LABELLED = 0.9744, 0.9689


class Bench:
    def __init__(self, path: Path, request: Request) -> None:
        path.parent.mkdir(exist_ok=True)
        self.project = Project.open(path)
        earlier = self.project.runs()
        self.inputs = (
            earlier[0].inputs if earlier else finish(set_up(self.project, request, Inputs(), CPU))
        )

    def run(
        self, method: str, sets: tuple[SetRef, ...] = (), limit: int | None = None, **settings: Any
    ) -> str:
        """Takes up an earlier run with the same settings, if there is one."""
        inputs = replace(self.inputs, sets=sets, limit=limit, shuffle=None if limit else 0)
        assert inputs.model
        kind, info = catalogue.method_named(method).params, self.project.model_info(inputs.model)
        params = build(kind, settings).settled(info)
        same = (
            run.id
            for run in self.project.runs()
            if (run.method, run.inputs) == (method, inputs) and build(kind, run.params) == params
        )
        run = next(same, None) or runner.start(self.project, method, settings, inputs)
        finish(runner.execute(self.project, run, CPU))
        return run

    def rows(self, run: str, column: str, value: bool) -> SetRef:
        (ref,) = self.project.sets_of(run)
        chosen = np.flatnonzero(self.project.stage_images(ref)[column] == value)
        return SetRef(ref.key, tuple(chosen.tolist()))

    def job(self, run: str) -> Job:
        """For using what the project holds, without adding to it."""
        return Job(self.project.scratch(), self.project.run_info(run), CPU)

    def save(self) -> None:
        assert self.project.file
        finish(self.project.file.save())


def on_mnist() -> bool:
    bench = Bench(CACHE / "mutation-mnist.h5", MNIST)
    made = bench.project.result(
        bench.run("mutants", operator="NAI", rate=0.05, count=MUTANTS)
    ).summary
    print(f"{made['mutants']} of {made['tried']} candidates pass")
    sets = [
        bench.rows(bench.run(method, limit=seeds, quantize=False, **settings), "success", True)
        for method, seeds, settings, _ in ATTACKS.values()
    ]
    sets.append(bench.rows(bench.run("accuracy", limit=9000), "correct", False))
    run = bench.run("mutation-detect", tuple(sets), 1000, operator="NAI", rate=0.05, count=MUTANTS)
    result = bench.project.result(run)
    unchanged, *examined = (bench.project.stage_images(SetRef(s.key)) for s in result.sets)
    benign, met = unchanged.take(unchanged["correct"]), True
    papers = {name: attack[3] for name, attack in ATTACKS.items()}
    papers |= {"Wrongly labelled": WRONGLY_LABELLED, "Knowing attacker": None}
    print("Set | Images | AUROC | Paper | Flagged | Mean LCR | Mutants used |", *BASELINES)
    for (name, paper), images in zip(papers.items(), examined, strict=True):
        wrong = images.take(~images["correct"] & (images["case"] != "wrongly labelled"))
        wrong = images if name == "Wrongly labelled" else wrong
        area = auroc(wrong["lcr"], benign["lcr"])
        low, high = auroc_interval(wrong["lcr"], benign["lcr"], wrong.source, benign.source)
        others = (
            f"{auroc(b.sign * wrong[b.column], b.sign * benign[b.column]):.3f}"
            for b in BASELINES.values()
        )
        figures = (len(wrong), f"{area:.3f} ({low:.3f}–{high:.3f})", paper)
        means = (f"{wrong['lcr'].mean():.3f}", f"{wrong['mutants_used'].mean():.0f}")
        print(name, *figures, Rate.of(wrong["flagged"]), *means, *others, sep=" | ")
        met &= paper is None or area >= paper - ALLOWED_SHORTFALL
    print("False alarms:", Rate.of(benign["flagged"]), result.summary["verdicts"][0])
    for row in result.summary["by_rho"]:
        print(f"ρ = {row['rho']:g}: {row['false_alarm_rate']:.3f} false alarms")
    print("Knowing attacker gets through:", result.summary["knowing"]["evasion_rate"])
    return _kinds_of_fgsm(bench, run, benign) and met


def _kinds_of_fgsm(bench: Bench, run: str, benign: ImageSet) -> bool:
    """The authors' FGSM, which comes last, differs from the usual one in two ways.

    It gives logits to `nll_loss`, and so only lowers the true class's. And it does not clip: each
    image is stretched to fill an 8-bit PNG, and kept if it fools the model before and after.
    """
    job = bench.job(run)
    detector, (seeds, labels) = finish(mutation_detector(job, PoolWish())), job.tensors(benign)

    def fooled(images: torch.Tensor) -> torch.Tensor:
        return job.model.logits(images).argmax(1) != labels

    print("FGSM's loss | Pixels | Fooled | AUROC | Mean LCR | Flagged | PCS above 0.9 | PCS")
    for name, loss in (("Cross-entropy", F.cross_entropy), ("True logit", F.nll_loss)):
        leaf = seeds.clone().requires_grad_()
        (slope,) = torch.autograd.grad(loss(job.model(leaf), labels, reduction="sum"), leaf)
        moved = seeds + EPSILON * slope.sign()
        low, high = moved.amin((1, 2, 3), True), moved.amax((1, 2, 3), True)
        clipped, stretched = moved.clamp(0, 1), (255 * (moved - low) / (high - low)).round() / 255
        for pixels, images, kept in (
            ("clipped", clipped, fooled(clipped)),
            ("stretched", stretched, fooled(moved) & fooled(stretched)),
        ):
            found = finish(
                within(detector.examine(images[kept], job.draws(range(int(kept.sum())))), 0, 1)
            )
            lcr, margin = found["lcr"], pcs(job.model.logits(images[kept]))
            area = auroc(lcr, benign["lcr"])
            ends = auroc_interval(lcr, benign["lcr"], benign.source[kept.numpy()], benign.source)
            shown = f"{len(lcr)} of {len(seeds)}", "{:.3f} ({:.3f}–{:.3f})".format(area, *ends)
            counts = found["flagged"].sum(), (margin > 0.9).sum()
            plain = f"{auroc(-margin, -benign['pcs']):.3f}"
            print(name, pixels, *shown, f"{lcr.mean():.3f}", *counts, plain, sep=" | ")
    return area >= AUTHORS_FGSM - ALLOWED_SHORTFALL


def on_authors_model() -> bool:
    """FGSM alone, on the LeNet-5 that comes with the authors' code."""
    options = ModelOptions(arch="lenet5", scale=1, mean=(0.1307,), std=(0.3081,))
    request = Request(DATA / "wild-models/mutation_testing_lenet.pkl", MNIST.data, None, options)
    bench, (method, seeds, settings, _) = (
        Bench(CACHE / "mutation-authors.h5", request),
        ATTACKS[FGSM],
    )
    attack = bench.run(method, limit=seeds, quantize=False, **settings)
    sets = (bench.rows(attack, "success", True),)
    run = bench.run("mutation-detect", sets, seeds, knowing_images=0, copies=4)
    unchanged = bench.project.stage_images(SetRef(bench.project.result(run).sets[0].key))
    return _kinds_of_fgsm(bench, run, unchanged.take(unchanged["correct"]))


def on_resnet20() -> bool:
    subject, (images, labels) = SUBJECTS["resnet20"], cifar10(1000)
    data = from_arrays("CIFAR-10", images.permute(0, 2, 3, 1).numpy(), labels.numpy(), "evaluation")
    options = ModelOptions(scale=1, mean=subject.mean, std=subject.std, channels="rgb")
    bench = Bench(CACHE / "mutation-resnet20.h5", Request(subject.model_path, data, None, options))
    attack = bench.run("fgsm", limit=100, epsilon=0.0075, quantize=False)
    sets = (bench.rows(attack, "success", True),)
    print("Operator | Kept | Tried | Attacks | Benign | AUROC | Normal LCR")
    for operator in get_args(Operator):
        pool = {"operator": operator, "rate": 0.005, "count": 20}
        made = bench.project.result(bench.run("mutants", **pool)).summary
        run = bench.run("mutation-detect", sets, 100, knowing_images=0, copies=4, **pool)
        found = bench.project.result(run).summary
        counts = made["mutants"], made["tried"], found["adversarial"], found["benign"]
        area = "{:.3f} ({:.2f}–{:.2f})".format(found["auroc"], *found["auroc_interval"])
        print(operator, *counts, area, f"{found['normal_lcr']:.3f}", sep=" | ")
    return True


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def timing() -> bool:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "timing.h5"
        bench = Bench(path, MNIST)
        (predictions,) = bench.project.sets_of(bench.run("accuracy", limit=10))
        for operator in get_args(Operator):  # NAI is the last, so the detector takes its pool
            bench.save()
            size, began = path.stat().st_size, time.perf_counter()
            run = bench.run("mutants", operator=operator, rate=0.05, count=MUTANTS)
            spent = time.perf_counter() - began
            bench.save()
            megabytes = (path.stat().st_size - size) / 1e6
            made = bench.project.result(run).summary["mutants"]
            print(f"{operator}: a pool of {made} takes {spent:.1f} s and {megabytes:.2f} MB")
            met &= made == MUTANTS and spent < 60 and megabytes < 20
        one = [(SetRef(predictions.key, (row,)),) for row in range(10)]
        first, *later = (seconds(bench.run, "mutation-detect", sets) for sets in one)
        job = bench.job(run)
        detector, images = finish(mutation_detector(job, PoolWish())), mnist(10)[0].split(1)
        examine = (within(detector.examine(image, job.draws(range(1))), 0, 1) for image in images)
        verdict = median(seconds(finish, work) for work in examine)
        print(
            f"One image: {verdict:.3f} s for the verdict; {median(later):.3f} s as a stored run "
            f"with the baselines; {first:.1f} s for the first, which calibrates"
        )
        assert bench.project.file
        bench.project.file.close()
    return met and verdict < 0.2


def main() -> int:
    modes = {
        "mnist": on_mnist,
        "authors": on_authors_model,
        "resnet20": on_resnet20,
        "timing": timing,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    return 0 if modes[parser.parse_args().mode]() else 1


if __name__ == "__main__":
    sys.exit(main())
