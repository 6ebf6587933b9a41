"""The models and images that stand for the papers' subjects."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks.subjects import DATA, IMAGENET_MEAN, IMAGENET_STD
from fissure.cli.terminal import watch
from fissure.engine.app.demo import DEMO
from fissure.engine.app.export.model import export_model
from fissure.engine.app.setup.request import Request, set_up
from fissure.engine.core.records import to_json
from fissure.engine.jobs import runner
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.info import ModelOptions
from fissure.engine.project.project import Project
from fissure.engine.workflows.plans.choices import as_text
from fissure.engine.workflows.plans.format import DataName, Values

# Evaluation and training images. Any other set is downloaded.
_PLACES: dict[DataName, tuple[Path, Path | None]] = {
    "mnist": (DATA / "mnist", DATA / "mnist"),
    "fashion-mnist": (DATA / "fashion-mnist", DATA / "fashion-mnist"),
    "cifar10": (DATA / "cifar10/test.npz", DATA / "cifar10"),
    "imagenet": (DATA / "imagenet-sample/labels.csv", None),
}
_RESNET20 = ModelOptions("resnet20-padded", 1, IMAGENET_MEAN, IMAGENET_STD, "rgb")
# In floats: a model that rounds its input keeps the paper's attacks from stopping at the boundary.
_MOBILENET = "timm/mobilenetv2_100.ra_in1k"


def images_of(data: DataName) -> tuple[Path, Path | None]:
    return _PLACES.get(data, (Path(data), Path(data)))


def supplied(subject: str, data: DataName) -> tuple[Request, str] | None:
    """A ready model for the subject, and what to call it."""
    if subject == "mnist-lenet5":
        return Request(DEMO.model, options=DEMO.options), "the demo's LeNet-5"
    if subject == "cifar10-resnet20":
        request = Request(DATA / "models/resnet20-12fca82f.th", options=_RESNET20)
        return request, "Yerlan Idelbayev's ResNet-20"
    if data == "imagenet":
        return Request(Path(_MOBILENET)), f"MobileNet V2 ({_MOBILENET})"
    return None


@contextmanager
def opened(path: Path) -> Iterator[Project]:
    project = Project.open(path)
    assert project.file
    try:
        yield project
    finally:
        try:
            watch(project.file.save(), "Saving")
        finally:
            project.file.close()


def trained(
    subject: str, settings: Values, images: Request, folder: Path, device: torch.device
) -> tuple[Request, str]:
    """Trained once for all papers that ask for the same."""
    question = to_json([sorted(settings.items()), str(images.train_data)])
    file = folder / f"{subject}-{hashlib.sha256(question).hexdigest()[:6]}.safetensors"
    with FileLock(file.with_suffix(".training")):
        if not file.exists():
            with opened(file.with_suffix(".h5")) as project:
                if not project.ids("runs"):
                    inputs = watch(set_up(project, images, Inputs(), device), "Setting up")
                    runner.start(project, "train", settings, inputs)
                run = project.ids("runs")[0]
                watch(runner.execute(project, run, device), f"Training {subject}")
                watch(export_model(project, project.model_of_run(run), file), "Exporting")
    told = ", ".join(f"{key}={as_text(value)}" for key, value in settings.items())
    return Request(file), f"made by `train` with {told}"
