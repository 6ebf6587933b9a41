"""Whether a detector's false alarms on a few images foretell those on new ones.

    python -m benchmarks.few_images

Each draw gives the demo's LeNet-5 a project of 30 MNIST test images, which is too few to set any
aside. The detector that comes of it then examines 300 others.
"""

import argparse

import numpy as np
from torch import Tensor

from benchmarks.subjects import mnist
from fissure import api
from fissure.engine.app.demo import DEMO
from fissure.engine.core.devices import choose_device
from fissure.engine.core.progress import finish
from fissure.engine.jobs.context import Job
from fissure.engine.methods.detection.base import fitted_detector

IMAGES, NEW_IMAGES = 30, 300
DETECTORS: dict[str, dict[str, object]] = {
    "feature-squeezing": {},
    "binary-classifier": {},
    "combined-detect": {"count": 100},
    "mutation-detect": {"count": 100, "baselines": False},
}


def false_alarms(name: str, images: Tensor, labels: Tensor) -> list[float]:
    """As the run reports them; then of its detector on the same images, and on the new ones."""
    model = api.load_model(DEMO.model, arch="lenet5", scale=1, mean=0, std=1)
    data = api.load_data(images[:IMAGES], labels[:IMAGES])
    settings = DETECTORS[name] | {"attacks": "fgsm", "attack_images": 1, "knowing_images": 0}
    run = api.run(name, model, data, **settings)
    job = Job(run._project, run._project.run_info(run.id), choose_device("cpu"))
    detector, _ = finish(fitted_detector(job, name, settings))
    flagged = finish(detector.examine(images, job.draws(range(len(images)))))["flagged"]
    benign = (job.model.logits(images).argmax(1) == labels).numpy()
    own = np.arange(len(images)) < IMAGES
    rates = (flagged[benign & part].mean() for part in (own, ~own))
    return [run.summary["false_alarm_rate"], *rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--only", choices=DETECTORS, nargs="+", default=DETECTORS)
    arguments, (images, labels) = parser.parse_args(), mnist(10_000)
    print("| Detector | Reported | On the images that it was fitted on | On new images |")
    print("|---|---|---|---|")
    for name in arguments.only:
        draws = np.random.default_rng(0).permutation(len(images))
        draws = draws[: arguments.draws * (IMAGES + NEW_IMAGES)].reshape(arguments.draws, -1)
        rates = 100 * np.array([false_alarms(name, images[rows], labels[rows]) for rows in draws])
        errors = rates.std(0, ddof=1) / np.sqrt(len(rates))
        cells = (
            f"{mean:.1f} ± {error:.1f}" for mean, error in zip(rates.mean(0), errors, strict=True)
        )
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
