"""What `kuk` and `kuk-gradient` find and confirm: on the demo's LeNet-5, or briefly on ResNet-20.

The runs use one thread and a project in benchmarks/.cache, so the command resumes after Ctrl-C.
LeNet-5's confirmed cases are then measured again with plain PyTorch and its own dropout.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fissure
from benchmarks.subjects import DATA, SUBJECTS, mnist
from fissure import resources
from fissure.api import Project, Run

CACHE = Path(__file__).parent / ".cache"
METHODS = ("kuk-gradient", "kuk")
EPSILON, SEEDS, RECHECK_PASSES = 0.3, 200, 1000
RESNET_SETTINGS: dict[str, dict[str, Any]] = {
    "kuk-gradient": {"limit": 4, "confirm_passes": 400, "attempts": 1},
    "kuk": {"limit": 2, "confirm_passes": 400, "population": 20, "generations": 10, "passes": 20},
}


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


def set_up(project: Project, name: str) -> None:
    """Reads the files and calibrates the dropout, which is not timed."""
    if name == "lenet5":
        model = fissure.load_model(resources.DEMO_MODEL, arch="lenet5", scale=1, mean=0, std=1)
        data = DATA / "mnist"
    else:
        subject = SUBJECTS[name]
        model = fissure.load_model(subject.model_path, scale=1, mean=subject.mean, std=subject.std)
        data = subject.data_path
    fissure.run("uncertainty", model, data, project=project, limit=1, device="cpu")


def finished(project: Project, method: str, settings: dict[str, Any], clock: Path) -> Run:
    """Runs or resumes the method, and adds the processor time to the file `clock`."""
    begun = [run for run in project.runs if run.method == method]
    if begun and begun[0].complete:
        return begun[0]
    before, began = float(clock.read_text()) if begun else 0.0, time.process_time()
    try:
        if begun:
            return begun[0].resume("cpu")
        return fissure.run(method, project=project, device="cpu", **settings)
    finally:
        clock.write_text(str(before + time.process_time() - began))


def holds(network: nn.Sequential, image: Tensor, label: int, pattern: str) -> bool:
    top = network.eval()(image[None])[0].softmax(0).topk(2)
    pcs, answer = top.values[0] - top.values[1], top.indices[0]
    prefix = network[:3](image[None]).expand(RECHECK_PASSES, -1, -1, -1)
    vro = int((network.train()[3:](prefix).argmax(1) != answer).sum()) / RECHECK_PASSES
    return bool(
        (pcs > 0.7 if pattern[0] == "H" else pcs < 0.3)
        and (vro > 0.6 if pattern[1] == "H" else vro < 0.4)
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


def row(name: str, method: str) -> str:
    clock, kept = (CACHE / f"{method}-{name}.{kind}" for kind in ("seconds", "json"))
    if not kept.exists():
        lenet = name == "lenet5"
        settings = RESNET_SETTINGS[method]
        if lenet:
            settings = {"limit": images_holding(SEEDS), "epsilon": EPSILON}
        with fissure.open_project(CACHE / f"kuk-{name}.h5") as project:
            if not any(run.complete for run in project.runs):
                set_up(project, name)
            run = finished(project, method, settings, clock)
            kept.write_text(json.dumps(run.summary | {"holds": rechecked(run) if lenet else "–"}))
    summary = json.loads(kept.read_text())
    counts = (f"{p['found']} / {p['confirmed']}" for p in (*summary["patterns"].values(), summary))
    cells = (summary["seeds"], *counts, summary["holds"], round(float(clock.read_text())))
    return f"| `{method}` | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("lenet5", "resnet20"), default="lenet5")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    CACHE.mkdir(exist_ok=True)
    print("| Found / confirmed | Seeds | LL | HH | LH | HL | All | Hold in PyTorch | CPU seconds |")
    print("|---" * 9 + "|")
    for method in chosen.methods:
        print(row(chosen.model, method), flush=True)


if __name__ == "__main__":
    main()
