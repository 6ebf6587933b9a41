"""Harden the demo's LeNet-5 at ε = 0.3, and score it with `autoattack` before and after.

The runs are kept in a project in benchmarks/.cache, so the command resumes. Training goes by the
clock: run it on an idle machine.
"""

import argparse
from pathlib import Path
from typing import Any

import fissure
from benchmarks.subjects import DATA
from fissure import resources
from fissure.api import Project, Run

CACHE = Path(__file__).parent / ".cache"
EPSILON = 0.3
CRITERIA = {"min_clean_accuracy": 0.98, "min_robust_accuracy": 0.9}


def once(project: Project, place: int, method: str, *given: Any, **keys: Any) -> Run:
    """The project's run of that method, the first (0) or the second (1), finished."""
    earlier = [run for run in project.runs if run.method == method]
    if place < len(earlier):
        return earlier[place].resume("cpu")
    return fissure.run(method, *given, project=project, device="cpu", epsilon=EPSILON, **keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--images", type=int, default=1000)
    chosen = parser.parse_args()
    original = fissure.load_model(resources.DEMO_MODEL, arch="lenet5", scale=1, mean=0, std=1)
    mnist, path = DATA / "mnist", CACHE / f"harden-{chosen.minutes:g}-{chosen.images}.h5"
    # Unrounded images, as in the papers: rounding would lower ε to 76/255.
    keys = {"limit": chosen.images, "quantize": False}
    with fissure.open_project(path) as project:
        settings = {"train_data": mnist, "minutes": chosen.minutes, **CRITERIA, **keys}
        settings["further_checks"] = False
        hardened = once(project, 0, "harden", original, mnist, **settings)
        before, after = (
            once(project, place, "autoattack", model, mnist, **keys).summary
            for place, model in enumerate((original, hardened))
        )
    summary = hardened.summary
    print("| Model | Clean | Transfer | Fresh `worst-case` | `autoattack` |\n" + "|---" * 5 + "|")
    for name, own, attack in (
        ("Original", summary["original"], before),
        ("Hardened", summary, after),
    ):
        rates = [(own, f"{kind}_accuracy") for kind in ("clean", "transfer", "robust")]
        cells = (_cell(*rate) for rate in (*rates, (attack, "robust_accuracy")))
        print(f"| {name} | {' | '.join(cells)} |")
    print(
        f"\n{after['images']:,} evaluation images. Recipe: {summary['recipe']}.\n"
        f"{summary['training_seconds']:.0f} s of training; {summary['epochs']:.1f} final epochs.\n"
        f"{hardened.seconds:.0f} s with the audit, whose verdict is {summary['verdict']}."
    )
    for trial in summary["trials"]:
        print("- {recipe}: {clean_accuracy:.1%} clean, {probe_accuracy:.1%} probe".format(**trial))


def _cell(summary: dict[str, Any], key: str) -> str:
    low, high = summary[f"{key}_interval"]
    return f"{summary[key]:.1%} ({100 * low:.1f}–{100 * high:.1f})"


if __name__ == "__main__":
    main()
