"""A model and its images, as the rivals get them and as Fissure does."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import fissure
from benchmarks import subjects
from fissure import api, resources
from fissure.engine.core.precision import precision_restored, use_full_precision
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.models.classifier import Classifier


@dataclass
class Arena:
    title: str
    network: nn.Module  # plain PyTorch, frozen, on the device
    images: Tensor
    labels: Tensor
    batch_sizes: tuple[int, ...]  # from which each rival gets its best

    @property
    def device(self) -> torch.device:
        return self.images.device

    def head(self, count: int) -> "Arena":
        images, labels = self.images[:count], self.labels[:count]
        sizes = tuple(dict.fromkeys(min(size, count) for size in self.batch_sizes))
        return Arena(self.title, self.network, images, labels, sizes)

    def right(self, count: int) -> "Arena":
        """The first images that the model gets right. Only Fissure would skip the others."""
        some = self.head(2 * count)
        rows = (some.answers(some.images) == some.labels).nonzero()[:, 0]
        images, labels = some.images[rows], some.labels[rows]
        return Arena(self.title, self.network, images, labels, self.batch_sizes).head(count)

    def answers(self, images: Tensor) -> Tensor:
        with torch.no_grad(), precision_restored():
            use_full_precision()  # whatever the tool under test used
            parts = images.split(self.batch_sizes[0])
            return torch.cat([self.network(part).argmax(1) for part in parts])

    @cached_property
    def _imported(self) -> api.Run:
        """Reading the model is not timed, as loading it is not for a rival."""
        model = fissure.load_model(self.network, scale=1, mean=0, std=1, channels="rgb")
        with subjects.none_set_aside():
            data = fissure.load_data(self.images, self.labels)
            return fissure.run("accuracy", model, data, device=str(self.device))

    @property
    def classifier(self) -> Classifier:
        project = self.head(2)._imported._project
        return project.load_model(project.ids("models")[0]).placed(self.device)

    def job(self) -> Job:
        """A new run's, for work that no method does on a model that is given."""
        project, scored = self._imported._project, self._imported.id
        run = runner.start(project, "accuracy", {}, project.run_info(scored).inputs)
        return Job(project, project.run_info(run), self.device)

    def ours(self, method: str, device: str = "", **settings: object) -> Callable[[], api.Run]:
        """The whole job: reading the images, judging, storing and describing the result."""
        project, device = api.Project(self._imported._project), device or str(self.device)

        def run() -> api.Run:
            done = fissure.run(
                method, project=project, limit=len(self.images), device=device, **settings
            )
            if fault := self._imported._project.run_info(done.id).gpu_fault:
                raise RuntimeError(f"the CPU took over, because {fault}")
            return done

        return run


def _digits(count: int) -> tuple[Tensor, Tensor]:
    """Without the data sets, the demo's 5,000 of the same test images."""
    if (subjects.DATA / "mnist").is_dir():
        return subjects.mnist(count)
    with np.load(resources.DEMO_TEST) as file:
        images, labels = file["images"][:count], file["labels"][:count]
    return torch.tensor(images)[:, None] / 255, torch.tensor(labels).long()


def _lenet5() -> tuple[nn.Module, Tensor, Tensor]:
    return subjects.lenet5(list(torch.load(resources.DEMO_MODEL).values())), *_digits(10_000)


def _robust_lenet5() -> tuple[nn.Module, Tensor, Tensor]:
    return subjects.robust_lenet5(), *_digits(10_000)


def _resnet20() -> tuple[nn.Module, Tensor, Tensor]:
    return subjects.resnet20(), *subjects.cifar10(10_000)


def _resnet18() -> tuple[nn.Module, Tensor, Tensor]:
    import timm
    from torchvision import transforms

    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    normalise = transforms.Normalize(subjects.IMAGENET_MEAN, subjects.IMAGENET_STD)
    steps = (transforms.Resize(236), transforms.CenterCrop(224), transforms.ToTensor())
    folder, fit = subjects.DATA / "imagenet-sample", transforms.Compose(steps)
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    images = torch.stack([fit(Image.open(folder / row["file"]).convert("RGB")) for row in rows])
    labels = torch.tensor([int(row["index"]) for row in rows])
    return nn.Sequential(normalise, network).eval().requires_grad_(False), images, labels


_MODELS = {
    "lenet5": ("LeNet-5", _lenet5, (128, 256, 512, 1024)),
    "robust-lenet5": ("LeNet-5, adversarially trained", _robust_lenet5, (32, 64, 250)),
    "resnet20": ("ResNet-20", _resnet20, (8, 16, 32, 64)),
    "resnet18": ("ResNet-18, 224 px", _resnet18, (2, 4, 8)),
}
MODELS = tuple(_MODELS)
GPU_FACTOR = 16  # times the images and batch sizes, which a GPU needs to be kept busy


def arena(model: str, device: torch.device) -> Arena:
    """Raises OSError if the model's files are missing."""
    title, load, sizes = _MODELS[model]
    network, images, labels = load()
    sizes = sizes if device.type == "cpu" else tuple(GPU_FACTOR * size for size in sizes)
    return Arena(title, network.to(device), images.to(device), labels.to(device), sizes)
