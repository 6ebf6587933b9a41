"""Robust accuracy under FGSM, BIM and PGD: Fissure's against Foolbox's, with the same settings.

Each measurement runs on one thread and is kept in benchmarks/.cache, so the command resumes.
Both tools' images are checked and counted alike, with the plain PyTorch network. The exit status
is 1 if Fissure leaves over one point more standing.
"""

import argparse
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

import fissure
from benchmarks.subjects import SUBJECTS, none_set_aside

IMAGES, BATCH, ALLOWED_POINTS = 1000, 100, 1.0
CACHE = Path(__file__).parent / ".cache"
PEERS = {
    ("fgsm", "linf"): "FGSM",
    ("fgsm", "l2"): "FGM",
    ("bim", "linf"): "LinfBasicIterativeAttack",
    ("bim", "l2"): "L2BasicIterativeAttack",
    ("pgd", "linf"): "LinfPGD",
    ("pgd", "l2"): "L2PGD",
}


@dataclass(frozen=True)
class Case:
    model: str
    attack: str
    norm: str
    epsilon: float  # chosen to break about half
    steps: int = 1
    seeds: int = 1  # a random start can move either tool by a point, so runs are averaged

    @property
    def step_size(self) -> float:
        return self.epsilon * max(0.1, 2.5 / self.steps)


CASES = (
    Case("robust-lenet5", "fgsm", "linf", 0.5),
    Case("robust-lenet5", "fgsm", "l2", 28),  # the widest there is: no ε breaks half
    Case("robust-lenet5", "bim", "linf", 0.32, 40),
    Case("robust-lenet5", "bim", "l2", 2.5, 40),
    Case("robust-lenet5", "pgd", "linf", 0.32, 40, seeds=4),
    Case("robust-lenet5", "pgd", "l2", 2.5, 40, seeds=4),
    Case("resnet20", "fgsm", "linf", 1 / 255),
    Case("resnet20", "bim", "linf", 0.0025, 10),
    Case("resnet20", "pgd", "linf", 0.0025, 10),
)


def theirs(case: Case, seed: int) -> tuple[Tensor, float]:
    import foolbox

    subject = SUBJECTS[case.model]
    model = foolbox.PyTorchModel(subject.network(), (0, 1), device="cpu")
    settings = {"steps": case.steps, "abs_stepsize": case.step_size} if case.steps > 1 else {}
    attack = getattr(foolbox.attacks, PEERS[case.attack, case.norm])(**settings)
    batches = zip(*(part.split(BATCH) for part in subject.images(IMAGES)), strict=True)
    torch.manual_seed(seed)
    began = time.process_time()
    attacked = [attack(model, *batch, epsilons=case.epsilon)[1] for batch in batches]
    return torch.cat(attacked), time.process_time() - began


@none_set_aside()
def ours(case: Case, seed: int) -> tuple[Tensor, float]:
    subject = SUBJECTS[case.model]
    model = fissure.load_model(subject.model_path, scale=1, mean=subject.mean, std=subject.std)
    # A first run reads and checks the files, which Foolbox is not timed for either.
    set_up = fissure.run("accuracy", model, subject.data_path, limit=IMAGES, device="cpu")
    settings = {"epsilon": case.epsilon, "norm": case.norm, "quantize": False}
    if case.steps > 1:
        settings |= {"steps": case.steps, "step_size": case.step_size}
    began = time.process_time()
    run = fissure.run(case.attack, inputs=[set_up], seed=seed, device="cpu", **settings)
    return torch.from_numpy(run.images), time.process_time() - began


def robust_accuracy(case: Case, attacked: Tensor) -> float:
    network, (images, labels) = SUBJECTS[case.model].network(), SUBJECTS[case.model].images(IMAGES)
    lengths = (attacked - images).flatten(1).norm(p=2 if case.norm == "l2" else torch.inf, dim=1)
    assert lengths.max() <= case.epsilon * (1 + 1e-4), "an image is outside the budget"
    assert attacked.min() >= 0 and attacked.max() <= 1, "a pixel is outside its range"
    before, after = (
        torch.cat([network(batch).argmax(1) for batch in x.split(BATCH)])
        for x in (images, attacked)
    )
    return 100 * int(((before == labels) & (after == labels)).sum()) / IMAGES


def measure(case: Case, tool: str) -> dict[str, float]:
    runs = [measure_once(case, tool, seed) for seed in range(case.seeds)]
    return {key: fmean(run[key] for run in runs) for key in runs[0]}


def measure_once(case: Case, tool: str, seed: int) -> dict[str, float]:
    name = f"parity-{case.model}-{case.attack}-{case.norm}-{case.epsilon:g}-{case.steps}-{tool}"
    kept = CACHE / f"{name}-{seed}.json"
    if not kept.exists():
        attacked, seconds = (theirs if tool == "foolbox" else ours)(case, seed)
        CACHE.mkdir(exist_ok=True)
        kept.write_text(json.dumps({"robust": robust_accuracy(case, attacked), "cpu": seconds}))
    return json.loads(kept.read_text())


def main() -> int:
    models = sorted({case.model for case in CASES})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Attack | Norm | ε | Steps | Fissure | Foolbox | CPU seconds |")
    print("|---" * 8 + "|")
    worst = -100.0
    for case in (case for case in CASES if case.model in chosen.models):
        own, peer = measure(case, "fissure"), measure(case, "foolbox")
        worst = max(worst, own["robust"] - peer["robust"])
        print(
            f"| {case.model} | {case.attack} | {case.norm} | {case.epsilon:.3g} | {case.steps} "
            f"| {own['robust']:.1f}% | {peer['robust']:.1f}% "
            f"| {own['cpu']:.1f} against {peer['cpu']:.1f} |",
            flush=True,
        )
    return int(round(worst, 6) > ALLOWED_POINTS)


if __name__ == "__main__":
    sys.exit(main())
