"""What each fuzzer finds in a fixed number of steps, on the MNIST LeNet-5 and on ResNet-20.

Every stored finding is checked again with the plain PyTorch network, and against the fuzzer's
distance rule. Each row is kept in benchmarks/.cache, so the command resumes. The exit status is 1
if a fuzzer finds nothing.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fissure
from benchmarks.subjects import SUBJECTS, cifar10, lenet5, mnist, robust_lenet5
from fissure import resources

CACHE = Path(__file__).parent / ".cache"
IMAGES = {"lenet5": 100, "resnet20": 40}
LOADED = 2000  # images, of which the seeds are the first that are not set aside
STEPS = {"lenet5": 200, "resnet20": 60}
FUZZERS = ("fol-fuzz", "deephunter", "tensorfuzz", "deepxplore", "dlfuzz", "adapt")
ROWS: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in FUZZERS}
LENET_ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "dlfuzz, original": ("dlfuzz", {"form": "original"}),
    "deepxplore, differential": ("deepxplore", {"against": True}),
    "fol-fuzz, raw": ("fol-fuzz", {"step_rule": "raw"}),
    "fol-fuzz, raw, unguided": ("fol-fuzz", {"step_rule": "raw", "fol_weight": 0}),
    "deephunter, unguided": ("deephunter", {"criterion": "nc", "threshold": 1}),
    "tensorfuzz, 1,000 steps": ("tensorfuzz", {"steps": 1000}),
    "tensorfuzz, 1,000 steps, unguided": ("tensorfuzz", {"steps": 1000, "novelty": 1e9}),
    "gradient loop, unguided": ("deepxplore", {"neuron_weight": 0}),
}


@cache
def subject(model: str) -> tuple[Any, Any]:
    """A tenth of the images is for calibration, and gives DeepHunter its neuron ranges."""
    if model == "lenet5":
        loaded = fissure.load_model(resources.DEMO_MODEL, arch="lenet5", scale=1, mean=0, std=1)
        return loaded, fissure.load_data(*mnist(LOADED))
    known = SUBJECTS[model]
    loaded = fissure.load_model(known.model_path, scale=1, mean=known.mean, std=known.std)
    return loaded, fissure.load_data(*cifar10(LOADED))


def run(model: str, method: str, **settings: Any) -> Any:
    return fissure.run(method, *subject(model), limit=IMAGES[model], device="cpu", **settings)


def plain(model: str) -> tuple[nn.Module, Tensor, Tensor]:
    if model == "lenet5":
        return lenet5(list(torch.load(resources.DEMO_MODEL).values())), *mnist(LOADED)
    return SUBJECTS[model].network(), *cifar10(LOADED)


def verify(model: str, found: Any) -> None:
    """DeepHunter's rule refers to the transformed seed, so it is checked where there is none."""
    network, originals, labels = plain(model)
    columns, source = found.columns, found.columns["source"]
    images = (torch.from_numpy(found.images) * 255).round().byte() / 255
    clean, labels = originals[source], labels[source]
    answers = network(images).argmax(1)
    assert (network(clean).argmax(1) == labels).all(), "a seed is misclassified"
    against = robust_lenet5()(images).argmax(1) if "disagreement" in columns else labels
    assert (answers != against).all(), "a finding does not hold"
    change = (images - clean).flatten(1)
    if found.method == "tensorfuzz":
        lawful = change.abs().amax(1) <= found.params["epsilon"] + 1e-6
    elif found.method == "deephunter":
        lawful = ((change != 0).float().mean(1) < 0.02) | (change.abs().amax(1) < 0.2)
        lawful |= torch.from_numpy(columns["transformation"] != "")
    else:
        lawful = change.norm(dim=1) < 0.5 * clean.flatten(1).norm(dim=1)
    assert lawful.all(), "a finding breaks the distance rule"
    assert len(np.unique(source)) == found.summary["seeds_broken"]


def measure(model: str, method: str, settings: dict[str, Any]) -> dict[str, Any]:
    if "against" in settings:
        other = fissure.load_model(SUBJECTS["robust-lenet5"].model_path, scale=1, mean=0, std=1)
        settings = settings | {"against": other}
    found = run(model, method, **{"steps": STEPS[model]} | settings)
    if found.summary["kept"]:
        verify(model, found)
    return found.summary


def compare() -> dict[str, Any]:
    names = (*FUZZERS, "pgd", "deepfool")
    return run("lenet5", "compare-generators", generators=names, steps=60).summary


def kept(name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    path = CACHE / f"fuzzers-{'-'.join(name.replace(',', '').split())}.json"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def guidance_text(summary: dict[str, Any]) -> str:
    key = next(key for key in ("coverage", "corpus", "mean_fol") if key in summary)
    style = {"coverage": ".1%", "corpus": ",.0f", "mean_fol": ".2f"}[key]
    return f"{summary[f'seeds_{key}']:{style}} → {summary[key]:{style}}"


def print_fuzzers(model: str) -> bool:
    print(f"\n{model}: {IMAGES[model]} images, {STEPS[model]} steps\n")
    print("| Fuzzer | Seeds broken | Findings | Verified | Relative change | Guidance |")
    print("|---" * 6 + "|")
    all_found = True
    for row, (method, settings) in (ROWS | (LENET_ROWS if model == "lenet5" else {})).items():
        got = kept(f"{model} {row}", partial(measure, model, method, settings))
        all_found &= row not in FUZZERS or got["kept"] > 0
        low, high = got["success_rate_interval"]
        print(
            f"| {row} | {got['seeds_broken']} of {got['seeds']} ({100 * low:.0f}–{high:.0%}) "
            f"| {got['findings']:,} | {got['kept']:,} "
            f"| {got['median_relative_distance'] or 0:.2f} | {guidance_text(got)} |",
            flush=True,
        )
    return all_found


def print_map() -> None:
    summary = kept("map", compare)
    print("\n| Set | Placed | PCS | VRO |\n|---|---|---|---|")
    for entry in ({"name": "benign"} | summary["benign"], *summary["generators"]):
        cells = [
            f"{entry['mean'][key]:.3f} / {entry['variance'][key]:.3f}" if entry["placed"] else "–"
            for key in ("pcs", "vro")
        ]
        print(f"| {entry['name']} | {entry['placed']} | {' | '.join(cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(IMAGES), default=list(IMAGES))
    models = parser.parse_args().models
    torch.set_num_threads(1)
    found = [print_fuzzers(model) for model in models]
    if "lenet5" in models:
        print_map()
    return int(not all(found))


if __name__ == "__main__":
    sys.exit(main())
