"""How early each order comes to the images that a random 2×2 patch can fool.

The Fashion-MNIST LeNet-5 is trained once, with the `train` method, and kept in benchmarks/.cache.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import fissure
from benchmarks.subjects import DATA, SUBJECTS
from fissure import resources

CACHE = Path(__file__).parent / ".cache"
FASHION_EPOCHS = 5
USUAL = ("mnist", "fashion-mnist")
IMAGES = {"mnist": 1000, "fashion-mnist": 1000, "cifar10": 100}


def fashion_lenet5() -> Path:
    kept, data = CACHE / "fashion-lenet5.onnx", DATA / "fashion-mnist"
    if not kept.exists():
        training = fissure.load_data(data, train=True)
        run = fissure.run("train", None, data, train_data=training, epochs=FASHION_EPOCHS)
        run.export(kept)
    return kept


def inputs(name: str) -> dict[str, Any]:
    if name == "cifar10":
        subject = SUBJECTS["resnet20"]
        model = fissure.load_model(subject.model_path, scale=1, mean=subject.mean, std=subject.std)
        training = fissure.load_data(DATA / "cifar10/train-1.npz", train=True)
        return {"model": model, "data": subject.data_path, "train_data": training}
    path = resources.DEMO_MODEL if name == "mnist" else fashion_lenet5()
    return {
        "model": fissure.load_model(path, scale=1, mean=0, std=1),
        "data": DATA / name,
        "train_data": fissure.load_data(DATA / name, train=True),
    }


def measure(name: str, count: int, by: str) -> dict[str, Any]:
    kept = CACHE / f"prioritisation-{name}-{count}-{by}.json"
    if not kept.exists():
        run = fissure.run("prioritise-evaluation", **inputs(name), limit=count, by=by)
        kept.write_text(json.dumps(run.summary))
    return json.loads(kept.read_text())


def show(name: str, summary: dict[str, Any]) -> None:
    print(f"\n{name}, {summary['images']:,} images: {summary['faults']}\nFit: {summary['fit']}")
    kinds = [kind for kind, count in summary["faults"].items() if count]
    header = [*(f"APFD, {kind}" for kind in kinds), "F and Inc, inputs", "F and Inc, patches"]
    print("| Order |", " | ".join(header), "|")
    for by, found in summary["orderings"].items():
        cells = [f"{found['apfd'][kind]:.3f}" for kind in kinds]
        efforts = found["f_measure"].items()
        cells += [f"{f:.1f}, {found['inc'][unit]:.1%}" for unit, f in efforts if f]
        print(f"| {by} |", " | ".join(cells), "|")
    print("| best |", " | ".join(f"{summary['best_apfd'][kind]:.3f}" for kind in kinds), "| | |")
    if "vulnerable" in kinds:
        pd, best = summary["orderings"]["pd"], summary["best_apfd"]["vulnerable"]
        areas = pd["apfd"]["vulnerable"], *(pd["apfd_interval"]["vulnerable"] or ())
        shares = ", ".join(f"{(area - 0.5) / (best - 0.5):.1%}" for area in areas)
        print(f"PD's share of the way from chance to the best, and its 95% interval: {shares}")
        print(f"The 95% intervals of its Inc: {pd['inc_interval']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=list(IMAGES), default=USUAL)
    parser.add_argument("--limit", type=int, help="the number of images")
    parser.add_argument("--by", default="all", help="the orders, with commas between")
    arguments = parser.parse_args()
    CACHE.mkdir(exist_ok=True)
    for name in arguments.data:
        show(name, measure(name, arguments.limit or IMAGES[name], arguments.by))


if __name__ == "__main__":
    main()
