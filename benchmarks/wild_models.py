"""Opens model files as strangers saved them, given only each file and its data.

Prints the accuracy that `fissure check` finds beside the true one, and runs `pgd` and
`uncertainty` on a few images of each. With --timm, compares a timm model with timm's own pipeline.
"""

import argparse
import csv
import io
import json
import sys
import tempfile
import time
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks.subjects import DATA
from fissure import cli
from fissure.engine.project.project import Project

DATASETS = {"MNIST": "mnist", "Fashion-MNIST": "fashion-mnist", "CIFAR-10": "cifar10/test.npz"}
PROGRAMS = ("TorchScript", "PyTorch pickled nn.Module")
TOLERANCE = 0.005
FEW = 8


def command(*arguments: object) -> dict[str, Any]:
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = cli.main([*map(str, arguments), "--json"])
    if status:
        raise RuntimeError(err.getvalue().strip().splitlines()[-1])
    return json.loads(out.getvalue())


def measure(model: dict[str, Any]) -> tuple[bool, str]:
    given = ["--model", DATA / "wild-models" / model["file"]]
    given += ["--data", DATA / DATASETS[model["dataset"]]]
    given += ["--trust-code"] * (model["format"] in PROGRAMS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "project.h5"
        start = time.process_time()
        # What `fissure check` does, kept in a project so that the file is opened only once.
        found = command("run", "accuracy", "--project", path, *given)["summary"]["accuracy"]
        seconds = time.process_time() - start
        command("run", "pgd", "--project", path, "--limit", FEW, "--set", "steps=5")
        command("run", "uncertainty", "--project", path, "--limit", FEW, "--set", "passes=10")
        project = Project.open(path, read_only=True)
        with closing(project.records):
            info = project.model_info(project.ids("models")[0])
    true = model["expected_accuracy"]
    assumed = "assumed" if "architecture" in info.assumed else "in the file"
    return found >= true - TOLERANCE, f"{true:.2%} | {found:.2%} | {assumed} | {seconds:.0f}"


def wild_models(only: list[str]) -> bool:
    models = json.loads((DATA / "wild-models/manifest.json").read_text())["models"]
    models = [model for model in models if not only or model["file"] in only]
    print(
        "| File | Format | True | Found | Architecture | Processor seconds |", "|---" * 6, sep="\n"
    )
    passes = 0
    for model in models:
        try:
            passed, cells = measure(model)
        except RuntimeError as error:
            passed, cells = False, f"failed: {error}"
        passes += passed
        print(f"| {model['file']} | {model['format']} | {cells} |", flush=True)
    print(f"\n{passes} of {len(models)} are within {100 * TOLERANCE} point, and ran both methods.")
    return passes == len(models)


def against_timm(name: str) -> bool:
    import timm

    folder = DATA / "imagenet-sample"
    network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with (folder / "labels.csv").open(encoding="utf-8") as file, torch.no_grad():
        rows = list(csv.DictReader(file))
        theirs = 0
        for row in rows:
            image = transform(Image.open(folder / "images" / Path(row["file"]).name).convert("RGB"))
            theirs += int(network(image[None]).argmax()) == int(row["index"])
    ours = round(command("check", "--model", name, "--data", folder)["accuracy"] * len(rows))
    print(f"{name}, of {len(rows)} photographs: timm {theirs}, Fissure {ours}")
    return ours == theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="names from the manifest; all if none are given")
    parser.add_argument("--timm", metavar="NAME", help="such as timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    passed = against_timm(arguments.timm) if arguments.timm else wild_models(arguments.files)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
