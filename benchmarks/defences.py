"""The defence matrix, and the three numbers of each input repair.

Every run is kept in a project in benchmarks/.cache, so the command resumes, and the project opens
in the window.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fissure
from benchmarks.subjects import DATA, SUBJECTS
from fissure import resources
from fissure.api import Project, Run

CACHE = Path(__file__).parent / ".cache"
Step = tuple[str, int | None, dict[str, Any]]  # a method, its limit and its settings

SETS: dict[str, list[Step]] = {
    "lenet5": [
        ("fgsm", 200, {"mode": "smallest"}),
        ("bim", 200, {"mode": "smallest"}),
        ("deepfool", 200, {}),
        ("deephunter", 50, {"findings_per_seed": 4}),
        ("kuk-gradient", 100, {}),
    ],
    "resnet20": [("fgsm", 40, {})],
}
MATRIX: dict[str, Step] = {
    "lenet5": ("defence-matrix", None, {"epochs": 4}),
    "resnet20": (
        "defence-matrix",
        200,
        {
            "defences": ("feature-squeezing", "input-transformation", "pixel-deflection"),
            "images": 40,
            "knowing_images": 16,
            "knowing_steps": 30,
        },
    ),
}
REPAIRS: list[tuple[str, dict[str, Any]]] = [
    *(
        ("input-transformation", {"transformation": kind})
        for kind in ("jpeg", "bit-depth", "crops", "total-variation")
    ),
    ("pixel-deflection", {}),
]
REPAIR_SIZES = {"lenet5": (1000, 100), "resnet20": (200, 24)}  # images scored, and attacked


def set_up(project: Project, subject: str) -> None:
    if project.runs:
        return
    if subject == "lenet5":
        model = fissure.load_model(resources.DEMO_MODEL, scale=1, mean=0, std=1)
        data, training = DATA / "mnist", fissure.load_data(DATA / "mnist", train=True)
    else:
        known = SUBJECTS[subject]
        model = fissure.load_model(known.model_path, scale=1, mean=known.mean, std=known.std)
        data, training = known.data_path, None
    fissure.run("accuracy", model, data, train_data=training, project=project, limit=1)


def once(project: Project, step: Step, inputs: list[Run] | None = None) -> Run:
    method, limit, settings = step
    for run in project.runs:
        same = all(
            run.params.get(key) == (list(value) if isinstance(value, tuple) else value)
            for key, value in settings.items()
        )
        if run.method == method and same and not project._project.run_info(run.id).parent:
            return run.resume()
    return fissure.run(method, project=project, limit=limit, inputs=inputs or (), **settings)


def figure(found: dict[str, Any] | None, key: str = "handled_rate") -> str:
    if not found or found[key] is None:
        return "–"
    low, high = found[f"{key}_interval"]
    return f"{100 * found[key]:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def matrix_lines(project: Project, subject: str) -> Iterator[list[str]]:
    summary = once(project, MATRIX[subject], [once(project, s) for s in SETS[subject]]).summary
    defences = summary["defences"]
    yield ["Set", "Images", *defences]
    parts = {c["name"]: [d["sets"][c["name"]] for d in defences.values()] for c in summary["sets"]}
    parts |= {key: [d[key] for d in defences.values()] for key in ("knowing", "common", "uncommon")}
    for name, cells in parts.items():
        yield [name, str((cells[0] or {}).get("images", "")), *map(figure, cells)]
    yield from ([name, reason] for name, reason in summary["left_out"].items())


def repair_lines(project: Project, subject: str) -> Iterator[list[str]]:
    keys, (limit, attacked) = ("clean", "transfer", "robust"), REPAIR_SIZES[subject]
    yield ["Repair", *keys]
    for number, (method, settings) in enumerate(REPAIRS):
        settings = settings | {"attacked": attacked, "effort": "quick"}
        summary = once(project, (method, limit, settings)).summary
        if not number:
            yield ["none", *(figure(summary["original"], f"{key}_accuracy") for key in keys)]
        yield [summary["repair"]["kind"], *(figure(summary, f"{key}_accuracy") for key in keys)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("matrix", "repairs"))
    parser.add_argument("subject", choices=tuple(SETS))
    chosen = parser.parse_args()
    CACHE.mkdir(exist_ok=True)
    with fissure.open_project(CACHE / f"defences-{chosen.subject}.h5") as project:
        set_up(project, chosen.subject)
        lines = matrix_lines if chosen.part == "matrix" else repair_lines
        for cells in lines(project, chosen.subject):
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
