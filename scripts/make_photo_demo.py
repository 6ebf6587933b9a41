"""Makes the photo demo's files: pictures of gears, and a model that has seen them by day alone.

Usage: python -m scripts.make_photo_demo
"""

import csv
import io
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from fissure import resources
from fissure.engine.data.pixels import as_bytes, fitted
from fissure.engine.data.shapes import Fit
from fissure.engine.importers.onnx.annotations import clear_annotations
from scripts.draw_gears import CLASSES, draw

SHAPE = (3, 224, 224)
SHIPPED = {resources.GEARS_TEST: 300, resources.GEARS_TRAIN: 400}
LEARNT_FROM, EPOCHS, BATCH = 1200, 12, 16
NIGHTS = 5  # one picture in so many


def pictures(count: int, seed: int, *, nights: bool) -> Iterator[tuple[bytes, str, bool]]:
    """Each as a JPEG file, with its class and whether it is from the night shift."""
    random = np.random.default_rng(seed)
    for number in random.permutation(count):
        fault, night = CLASSES[number % len(CLASSES)], nights and number % NIGHTS == 0
        file = io.BytesIO()
        Image.fromarray(draw(fault, night, random)).save(file, "JPEG", quality=80, optimize=True)
        yield file.getvalue(), fault, night


def write_zip(path: Path, count: int, seed: int) -> None:
    table = csv.writer(text := io.StringIO())
    table.writerow(["file", "label", "shift"])
    with zipfile.ZipFile(path, "w") as archive:
        for number, (content, fault, night) in enumerate(pictures(count, seed, nights=True)):
            name = f"gear-{1000 * seed + number}.jpg"
            archive.writestr(zipfile.ZipInfo(name), content)
            table.writerow([name, fault, "night" if night else "day"])
        archive.writestr(zipfile.ZipInfo("labels.csv"), text.getvalue())


def network() -> nn.Module:
    def unit(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers, inputs = unit(3, 24, 7, 4), 24
    for width, stride in ((32, 1), (48, 2), (48, 1), (64, 2), (96, 1)):
        layers += unit(inputs, width, 3, stride)
        inputs = width
    return nn.Sequential(*layers, nn.MaxPool2d(14), nn.Flatten(), nn.Linear(inputs, len(CLASSES)))


def by_day() -> tuple[Tensor, Tensor]:
    files, faults, _ = zip(*pictures(LEARNT_FROM, 0, nights=False), strict=True)
    images = [as_bytes(fitted([file], SHAPE, Fit("crop"))[0]) for file in files]
    return torch.tensor(np.array(images)), torch.tensor([*map(CLASSES.index, faults)])


def moved(images: Tensor) -> Tensor:
    """Turns, zooms and shifts each image. Its light and its sharpness stay as they are."""
    turn, zoom, across, down = torch.rand(4, len(images))
    scale = 1 / (0.95 + 0.55 * zoom**2)
    cos, sin = scale * (math.tau * turn).cos(), scale * (math.tau * turn).sin()
    rows = torch.stack([cos, -sin, 0.2 * across - 0.1, sin, cos, 0.2 * down - 0.1], 1)
    grid = F.affine_grid(rows.view(-1, 2, 3), [*images.shape], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def trained(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = network().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, EPOCHS * len(images) // BATCH)
    for epoch in range(EPOCHS):
        right = 0
        for rows in torch.randperm(len(images)).split(BATCH):
            batch = moved(images[rows] / 255)
            logits = model(batch.contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            F.cross_entropy(logits, labels[rows], label_smoothing=0.02).backward()
            optimiser.step()
            schedule.step()
            right += int((logits.argmax(1) == labels[rows]).sum())
        print(f"Epoch {epoch + 1}: {right / len(images):.1%} right", flush=True)
    return model.eval().to(memory_format=torch.contiguous_format)


def write_onnx(model: nn.Module, path: Path) -> None:
    names = {"input_names": ["images"], "output_names": ["logits"]}
    axes = {"images": {0: "batch"}, "logits": {0: "batch"}}
    torch.onnx.export(
        model, (torch.zeros(1, *SHAPE),), path, dynamic_axes=axes, dynamo=False, **names
    )
    clear_annotations(document := onnx.load(path))
    facts = {"class_names": json.dumps(CLASSES), "Image.NominalPixelRange": "Normalized_0_1"}
    onnx.helper.set_model_props(document, facts)
    onnx.save(document, path)


if __name__ == "__main__":
    for seed, (path, count) in enumerate(SHIPPED.items(), 1):
        write_zip(path, count, seed)
    write_onnx(trained(*by_day()), resources.GEARS_MODEL)
