"""Why the mMutant paper's label change rates for attacks are so high, on its authors' LeNet-5.

Their code stretches each attack to fill an 8-bit PNG, and counts the mutants that differ from the
label in the file's name. That label is the model's answer before the stretch, unless a further
script has renamed the file. This counts against both answers.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.mutation import CACHE, EPSILON, MNIST, Bench
from benchmarks.subjects import DATA, mnist
from fissure.engine.detection.mutation.operators import Operator
from fissure.engine.detection.mutation.pool import Pool, project_pool
from fissure.engine.detection.mutation.prefixes import Prefixes
from fissure.engine.models.info import ModelOptions
from fissure.engine.progress import finish
from fissure.engine.project.setup import Request

MUTANTS, IMAGES, SEEDS = 100, 500, 2000
POOLS: tuple[tuple[Operator, float], ...] = (
    ("NS", 0.01),
    ("NS", 0.05),
    ("WS", 0.05),
    ("GF", 0.05),
    ("NAI", 0.01),
    ("NAI", 0.05),
)


def change_rates(pool: Pool, images: Tensor, *references: Tensor) -> list[str]:
    prefixes = Prefixes(pool.weights, images)
    answers = torch.stack([prefixes.answers(pool.change(n)) for n in range(len(pool))])
    rates = (100 * (answers != labels).float().mean(0).numpy() for labels in references)
    return [f"{lcr.mean():.2f} ± {2.58 * lcr.std() / np.sqrt(len(lcr)):.2f}" for lcr in rates]


def main() -> None:
    options = ModelOptions(arch="lenet5", scale=1, mean=(0.1307,), std=(0.3081,))
    request = Request(DATA / "wild-models/mutation_testing_lenet.pkl", MNIST.data, None, options)
    bench = Bench(CACHE / "mutation-authors.h5", request)
    job = bench.job(bench.run("accuracy", limit=1))

    def answers(images: Tensor) -> Tensor:
        return job.model.logits(images).argmax(1)

    images, labels = mnist(10_000)
    own = answers(images)
    right = own == labels
    seeds, truth = images[right][:SEEDS].requires_grad_(), labels[right][:SEEDS]
    (slope,) = torch.autograd.grad(F.nll_loss(job.model(seeds), truth, reduction="sum"), seeds)
    moved = seeds.detach() + EPSILON * slope.sign()
    fooled = answers(moved) != truth
    moved, truth = moved[fooled][:IMAGES], truth[fooled][:IMAGES]
    low, high = moved.amin((1, 2, 3), True), moved.amax((1, 2, 3), True)
    saved = (255 * (moved - low) / (high - low)).round() / 255
    before, after = answers(moved), answers(saved)
    print(
        f"{int((~right).sum())} mistakes; {len(saved)} attacks, of which saving changes the answer "
        f"of {int((before != after).sum())}, and {int((after == truth).sum())} no longer fool"
    )
    print("Pool | Normal | Wrongly labelled | FGSM, answer after saving | before")
    for operator, rate in POOLS:
        pool = finish(project_pool(job, operator, rate, MUTANTS))
        normal = change_rates(pool, seeds.detach()[:IMAGES], labels[right][:IMAGES])
        wrong = change_rates(pool, images[~right], own[~right])
        attacks = change_rates(pool, saved, after, before)
        print(f"{operator} {rate}", *normal, *wrong, *attacks, sep=" | ")


if __name__ == "__main__":
    main()
