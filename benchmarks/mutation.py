"""Mutation detection against the figures of Wang et al., and its speed.

`timing` starts afresh, and wants an idle machine. The other modes keep their runs in projects in
benchmarks/.cache, so they resume. The exit status is 1 if a target is missed.
"""

import argparse
import copy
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

from benchmarks.subjects import DATA, SUBJECTS, cifar10, mnist
from fissure.engine import catalogue, running
from fissure.engine.data.arrays import from_arrays
from fissure.engine.data.imageset import ImageSet
from fissure.engine.demo import DEMO
from fissure.engine.detection.mutation.baselines import BASELINES
from fissure.engine.detection.mutation.detector import mutation_detector
from fissure.engine.detection.mutation.operators import Operator, change_of, draw
from fissure.engine.detection.mutation.screening import count_right, needed, screen
from fissure.engine.detection.mutation.weights import Weights
from fissure.engine.job import Job
from fissure.engine.models.info import ModelOptions
from fissure.engine.params import build
from fissure.engine.progress import finish, within
from fissure.engine.project.project import Project
from fissure.engine.project.setup import Request, set_up
from fissure.engine.runs import Inputs, SetRef
from fissure.engine.stats import Rate, auroc, auroc_interval

CPU = torch.device("cpu")
CACHE = Path(__file__).parent / ".cache"
MNIST = Request(DEMO.model, DATA / "mnist", DEMO.train_data, DEMO.options)
ALLOWED_SHORTFALL = 0.03
CANDIDATES = 200
FGSM, SURE = "FGSM, ε = 0.108", 0.9

# The method, its seeds, its settings, and the paper's AUROC for NAI in Table V.
ATTACKS: dict[str, tuple[str, int, dict[str, Any], float | None]] = {
    # The authors' code applies its ε of 0.35 to standardised images.
    FGSM: ("fgsm", 1000, {"epsilon": 0.108}, 0.9744),
    "FGSM, ε = 0.35": ("fgsm", 300, {"epsilon": 0.35}, None),
    "JSMA": ("jsma", 300, {"gamma": 0.12}, 0.9965),
    # A tenth of the paper's 10,000 steps, each ten times as long.
    "C&W": ("cw", 500, {"constant": 0.6, "rounds": 1, "learning_rate": 0.01}, 0.9576),
    "DeepFool": ("deepfool", 300, {}, 0.9881),
    "PGD-40, ε = 0.3": ("pgd", 300, {"epsilon": 0.3, "steps": 40, "retire": False}, None),
}
WRONGLY_LABELLED = 0.9689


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
        inputs = replace(self.inputs, sets=sets, limit=limit)
        assert inputs.model
        kind, info = catalogue.method_named(method).params, self.project.model_info(inputs.model)
        params = build(kind, settings).settled(info)
        same = (
            run.id
            for run in self.project.runs()
            if (run.method, run.inputs) == (method, inputs) and build(kind, run.params) == params
        )
        run = next(same, None) or running.start(self.project, method, settings, inputs)
        finish(running.execute(self.project, run, CPU))
        return run

    def rows(self, run: str, column: str, value: bool) -> SetRef:
        (ref,) = self.project.sets_of(run)
        chosen = np.flatnonzero(self.project.stage_images(ref)[column] == value)
        return SetRef(ref.key, tuple(chosen.tolist()))

    def save(self) -> None:
        assert self.project.file
        finish(self.project.file.fold())


def on_mnist() -> bool:
    bench = Bench(CACHE / "mutation-mnist.h5", MNIST)
    made = bench.project.result(bench.run("mutants", operator="NAI", rate=0.05, count=500)).summary
    print(f"{made['mutants']} of {made['tried']} candidates pass")
    sets = [
        bench.rows(bench.run(method, limit=seeds, quantize=False, **settings), "success", True)
        for method, seeds, settings, _ in ATTACKS.values()
    ]
    sets.append(bench.rows(bench.run("accuracy", limit=9000), "correct", False))
    run = bench.run("mutation-detect", tuple(sets), 1000, operator="NAI", rate=0.05, count=500)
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
    _by_confidence(examined[0], benign)
    print("False alarms:", Rate.of(benign["flagged"]), result.summary["verdicts"][0])
    for row in result.summary["by_rho"]:
        print(f"ρ = {row['rho']:g}: {row['false_alarm_rate']:.3f} false alarms")
    print("Knowing attacker gets through:", result.summary["knowing"]["evasion_rate"])
    return met


def _by_confidence(attacks: ImageSet, benign: ImageSet) -> None:
    attacks = attacks.take(attacks["case"] == "adversarial")
    sure = attacks["pcs"] > SURE
    for name, rows in ((f"above {SURE}", sure), ("below", ~sure)):
        area = auroc(attacks["lcr"][rows], benign["lcr"])
        print(f"{FGSM}, PCS {name}: {Rate.of(rows)}, AUROC {area:.3f}")


def on_authors_model() -> bool:
    """FGSM alone, on the LeNet-5 that the paper's own figures come from."""
    options = ModelOptions(arch="lenet5", scale=1, mean=(0.1307,), std=(0.3081,))
    request = Request(DATA / "wild-models/mutation_testing_lenet.pkl", MNIST.data, None, options)
    bench, (method, seeds, settings, paper) = (
        Bench(CACHE / "mutation-authors.h5", request),
        ATTACKS[FGSM],
    )
    sets = (
        bench.rows(bench.run(method, limit=seeds, quantize=False, **settings), "success", True),
    )
    run = bench.run("mutation-detect", sets, seeds, knowing_images=0, copies=4)
    result = bench.project.result(run)
    unchanged, attacks = (bench.project.stage_images(SetRef(s.key)) for s in result.sets)
    print(*(f"{k}: {result.summary[k]}" for k in ("adversarial", "auroc", "auroc_interval")))
    _by_confidence(attacks, unchanged.take(unchanged["correct"]))
    return bool(paper and result.summary["auroc"] >= paper - ALLOWED_SHORTFALL)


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
        for operator in ("GF", "WS", "NS", "NAI"):
            bench.save()
            size, began = path.stat().st_size, time.perf_counter()
            run = bench.run("mutants", operator=operator, rate=0.05, count=500)
            spent = time.perf_counter() - began
            bench.save()
            megabytes = (path.stat().st_size - size) / 1e6
            print(f"{operator}: a pool of 500 takes {spent:.1f} s and {megabytes:.2f} MB")
            met &= spent < 60 and megabytes < 20
        job = Job(bench.project, bench.project.run_info(run), CPU)
        detector = finish(mutation_detector(job))
        images = mnist(10)[0].split(1)
        examine = (within(detector.examine(image, job.random()), 0, 1) for image in images)
        verdict = median(seconds(finish, work) for work in examine)
        one = [(SetRef(predictions.key, (row,)),) for row in range(10)]
        whole = median(seconds(bench.run, "mutation-detect", sets) for sets in one)
        print(f"One image: {verdict:.3f} s; {whole:.3f} s as a stored run, with the baselines")
        return _screening(job) and met and verdict < 0.2


def _screening(job: Job) -> bool:
    """Both ways use the same fast layout of the model, and the same candidates."""
    weights, (images, labels) = Weights(job.model), mnist(10_000)
    mutants = [draw(weights, "NAI", 0.05, np.random.default_rng(n)) for n in range(CANDIDATES)]
    changes = [change_of(weights, "NAI", mutant) for mutant in mutants]

    def read(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return images[rows], labels[rows]

    began = time.perf_counter()
    need = needed(finish(within(count_right(weights, read, len(images)), 0, 1)))
    order = np.random.default_rng(0).permutation(len(images))
    passed, seen, _ = finish(within(screen(weights, changes, read, order, need), 0, 1))
    middle, decisions = time.perf_counter(), []
    for change in changes:
        with weights.changed(change):
            mutant = copy.deepcopy(weights.model)
        decisions.append(int((mutant.logits(images).argmax(1) == labels).sum()) >= need)
    ours, plain = middle - began, time.perf_counter() - middle
    agreed = int((passed == decisions).sum())
    print(
        f"Screening {CANDIDATES} candidates on 10,000 images: {ours:.1f} s against {plain:.1f} s, "
        f"{plain / ours:.0f} times faster; {agreed} decisions agree; {seen.mean():.0f} images each"
    )
    return plain / ours >= 30 and agreed == CANDIDATES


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
