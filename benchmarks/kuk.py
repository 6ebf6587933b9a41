"""What `kuk` and `kuk-gradient` find and confirm on the demo's LeNet-5 and MNIST.

Each method runs on one thread in its own project in benchmarks/.cache, so the command resumes
after Ctrl-C. The confirmed cases are then measured again with plain PyTorch and its own dropout.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import fissure
from benchmarks.subjects import DATA, mnist
from fissure import resources
from fissure.api import Run

CACHE = Path(__file__).parent / ".cache"
METHODS = ("kuk-gradient", "kuk")
EPSILON, RECHECK_PASSES = 0.3, 1000


def lenet5(rate: float = 0.0) -> nn.Sequential:
    """With dropout after each pooling layer and hidden dense layer."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(rate)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(rate), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Dropout(rate)),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Dropout(rate), nn.Linear(84, 10)),
    )
    weights = torch.load(resources.DEMO_MODEL).values()
    network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
    return network.eval().requires_grad_(False)


def images_holding(seeds: int) -> int:
    """How many of the first images it takes to have so many that the model gets right."""
    images, labels = mnist(2 * seeds)
    return int((lenet5()(images).argmax(1) == labels).nonzero()[seeds - 1]) + 1


def finished(project: fissure.api.Project, method: str, seeds: int, clock: Path) -> Run:
    """Runs or resumes the method, and adds the processor time to the file `clock`."""
    if not project.runs:  # so that reading the files and calibrating the dropout are not timed
        model = fissure.load_model(resources.DEMO_MODEL, arch="lenet5", scale=1, mean=0, std=1)
        fissure.run("uncertainty", model, DATA / "mnist", project=project, limit=1, device="cpu")
        clock.write_text("0")
    run = project.runs[-1]
    if run.method == method and run.complete:
        return run
    limit, began = images_holding(seeds), time.process_time()
    try:
        if run.method == method:
            return run.resume("cpu")
        return fissure.run(method, project=project, limit=limit, device="cpu", epsilon=EPSILON)
    finally:
        clock.write_text(str(float(clock.read_text()) + time.process_time() - began))


def holds(network: nn.Sequential, image: Tensor, label: int, pattern: str) -> bool:
    top = network.eval()(image[None])[0].softmax(0).topk(2)
    pcs, answer = top.values[0] - top.values[1], top.indices[0]
    prefix = network[:3](image[None]).expand(RECHECK_PASSES, -1, -1, -1)
    dissent = int((network.train()[3:](prefix).argmax(1) != answer).sum())
    return bool(
        (pcs > 0.7 if pattern[0] == "H" else pcs < 0.3)
        and (
            dissent > 0.6 * RECHECK_PASSES if pattern[1] == "H" else dissent < 0.4 * RECHECK_PASSES
        )
        and {"LH": answer == label, "HL": answer != label}.get(pattern, True)
    )


def rechecked(run: Run) -> int:
    columns, images = run.columns, torch.from_numpy(run.images)
    clean, labels = (part[columns["source"]] for part in mnist(10_000))
    assert (images - clean).abs().max() <= EPSILON, "an image is outside the budget"
    assert np.array_equal((images * 255).round() / 255, images), "an image is off the 8-bit grid"
    network = lenet5(run.summary["dropout"]["rate"])
    torch.manual_seed(0)
    cases = zip(images, labels.tolist(), columns["pattern"], strict=True)
    return sum(holds(network, *case) for case in cases)


def row(method: str, seeds: int) -> str:
    CACHE.mkdir(exist_ok=True)
    stem = CACHE / f"{method}-{seeds}"
    clock, kept = stem.with_suffix(".seconds"), stem.with_suffix(".json")
    if not kept.exists():
        with fissure.open_project(stem.with_suffix(".h5")) as project:
            run = finished(project, method, seeds, clock)
            kept.write_text(json.dumps(run.summary | {"rechecked": rechecked(run)}))
    summary = json.loads(kept.read_text())
    parts = (*summary["patterns"].values(), summary)
    cells = [f"{part['found']} / {part['confirmed']}" for part in parts]
    cells += [str(summary["rechecked"]), f"{float(clock.read_text()):.0f}"]
    return f"| `{method}` | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=200)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    print("| Found / confirmed | LL | HH | LH | HL | All | Hold in PyTorch | CPU seconds |")
    print("|---" * 8 + "|")
    for method in chosen.methods:
        print(row(method, chosen.seeds), flush=True)


if __name__ == "__main__":
    main()
