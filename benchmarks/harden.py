"""Harden a LeNet-5 at ε = 0.3, and count what pyautoattack and a search of its band leave.

The run and the counts are kept in --results, so the command resumes. Harden goes by the clock: run
it on an idle machine.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fissure
from benchmarks.subjects import DATA
from fissure import resources
from fissure.engine.jobs.context import Job
from fissure.engine.methods.attacks.gradient_masking.smooth_backward import attacker_view
from fissure.engine.methods.training.band import band_for
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.gradients import input_gradient, log_odds_loss
from fissure.engine.models.optimise.network import optimised
from fissure.engine.project.project import Project
from fissure.engine.results.stats import Rate

EPSILON, CHUNK = 0.3, 100
MODELS = {  # by method: the file, and its mean and deviation
    "harden": (resources.DEMO_MODEL, 0, 1),
    "adversarial-training": (DATA / "wild-models" / "mutation_testing_lenet.pkl", 0.1307, 0.3081),
}
HARDEN = {"min_clean_accuracy": 0.98, "min_robust_accuracy": 0.9, "further_checks": False}
RESTARTS, STEP_SIZES = 6, (1, 0.5, 0.5, *[0.25] * 7, *[0.1] * 10)


def trained(path: Path, method: str, settings: dict[str, Any]) -> dict[str, Any]:
    file, mean, std = MODELS[method]
    model = fissure.load_model(file, arch="lenet5", scale=1, mean=mean, std=std)
    mnist = DATA / "mnist"
    # Unrounded images, as in the papers: rounding would lower ε to 76/255.
    keys = {"epsilon": EPSILON, "quantize": False, "train_data": mnist, **settings}
    with fissure.open_project(path) as project:
        if begun := [run for run in project.runs if run.method == method]:
            return begun[0].resume("cpu").summary
        return fissure.run(method, model, mnist, project=project, device="cpu", **keys).summary


def autoattack(model: Classifier, clean: Tensor, labels: Tensor) -> Tensor:
    from pyautoattack import AutoAttack

    attack = AutoAttack(optimised(model), eps=EPSILON, norm="Linf", version="standard", seed=0)
    attacked = attack.run_standard_evaluation(clean, labels)[0]
    return is_right(model, attacked, clean, labels)


def band_search(model: Classifier, clean: Tensor, labels: Tensor) -> Tensor:
    """PGD that knows the band, and keeps each pixel just inside it, where it has a gradient."""
    inside = band_for(EPSILON)[0] + 1e-4, band_for(EPSILON)[1] - 1e-4
    floor, ceiling = (clean - EPSILON).clamp(min=0), (clean + EPSILON).clamp(max=1)
    low, high = (end.clamp(*inside).clamp(floor, ceiling) for end in (floor, ceiling))
    standing, random = is_right(model, clean, clean, labels), torch.Generator().manual_seed(0)
    for restart in range(RESTARTS):
        view = attacker_view(model, soft=restart % 2 == 1)
        images = low + (high - low) * torch.rand(clean.shape, generator=random)
        for size in STEP_SIZES:
            leaf = images.detach().requires_grad_()
            gradient = input_gradient(log_odds_loss(view(leaf), labels), leaf)
            images = (images + size * (high - low) * gradient.sign()).clamp(low, high)
            standing &= is_right(model, images, clean, labels)
    return standing


def is_right(model: Classifier, images: Tensor, clean: Tensor, labels: Tensor) -> Tensor:
    assert (images - clean).abs().max() <= EPSILON + 1e-6, "an image is outside the budget"
    assert images.min() >= 0 and images.max() <= 1, "a pixel is outside its range"
    return model.logits(images).argmax(1) == labels


def kept(
    path: Path, attack: Callable[[Tensor, Tensor], Tensor], clean: Tensor, labels: Tensor
) -> np.ndarray:
    standing = json.loads(path.read_text()) if path.exists() else []
    while len(standing) < len(clean):
        rows = slice(len(standing), len(standing) + CHUNK)
        standing += attack(clean[rows], labels[rows]).tolist()
        path.write_text(json.dumps(standing))
    return np.array(standing[: len(clean)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", nargs="?", choices=MODELS, default="harden")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / ".cache")
    parser.add_argument("--minutes", type=float, default=10, help="of Harden")
    parser.add_argument("--images", type=int, default=1000, help="that are attacked")
    parser.add_argument("--rival-images", type=int, help="fewer for pyautoattack, which is slow")
    chosen = parser.parse_args()
    chosen.results.mkdir(parents=True, exist_ok=True)
    method, path = chosen.method, chosen.results / f"{chosen.method}.h5"
    own = HARDEN | {"minutes": chosen.minutes} if method == "harden" else {}
    summary = trained(path, method, own | {"limit": chosen.images})
    project = Project.open(path, read_only=True)
    run = next(run for run in project.runs() if run.method == method)
    job, model = Job(project, run, torch.device("cpu")), project.load_model(summary["model"])
    model, (clean, labels) = model.placed(job.device), job.tensors(job.imported("evaluation"))
    print(f"{summary.get('recipe', method)}: {summary['epochs']:.1f} epochs, {run.seconds:.0f} s")
    print(f"Clean: {Rate.of(is_right(model, clean, clean, labels).numpy())}")
    print(f"worst-case: {summary['robust_accuracy']:.1%}")
    found = []
    for attack, count in ((band_search, None), (autoattack, chosen.rival_images)):
        rows, file = slice(count or chosen.images), path.with_suffix(f".{attack.__name__}.json")
        found.append(kept(file, partial(attack, model), clean[rows], labels[rows]))
        print(f"{attack.__name__}: {Rate.of(found[-1])}", flush=True)
    print(f"Both: {Rate.of(found[0][: len(found[1])] & found[1])}")


if __name__ == "__main__":
    main()
