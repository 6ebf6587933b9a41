"""Small files for the app's checks, each with images that its own library has labelled."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import torch
import transformers
from PIL import Image
from pydicom.encaps import encapsulate

from tests.engine.importers.tflite import support as lite
from tests.engine.importers.transformers import support as hub
from tests.engine.importers.ultralytics import support as yolo


def int8_tflite(folder: Path) -> str:
    path = lite.quantised_net().save(folder / "int8.tflite")
    labels = lite.litert_answers(path, lite.IMAGES.astype(int) - 128).argmax(1)
    np.savez(folder / "tflite.npz", images=lite.IMAGES, labels=labels)
    return path.name


def transformers_folders(folder: Path) -> Iterator[str]:
    images = np.random.default_rng(0).integers(0, 256, (8, hub.SIDE, hub.SIDE, 3), np.uint8)
    processor = transformers.ViTImageProcessor(size={"height": hub.SIDE, "width": hub.SIDE})
    for family in ("resnet", "swin", "vit"):
        model = hub.tiny(family)
        model.save_pretrained(folder / family)
        processor.save_pretrained(folder / family)
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
        np.savez(folder / f"{family}.npz", images=images, labels=model(pixels).logits.argmax(1))
        yield family


def yolo_checkpoint(folder: Path) -> str:
    images = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)
    network = yolo.classifier()
    labels = network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).argmax(1)
    np.savez(folder / "yolo.npz", images=images, labels=labels)
    return yolo.save(folder / "best.pt", network).name


def teachable_machine_zip(folder: Path) -> str:
    """Its model tells blue from red by the mean pixel."""
    pool = {"name": "pool", "batch_input_shape": [None, 224, 224, 3]}
    dense = {"name": "dense", "units": 2, "use_bias": False, "activation": "softmax"}
    layers = [
        {"class_name": "GlobalAveragePooling2D", "config": pool},
        {"class_name": "Dense", "config": dense},
    ]
    weights = [{"name": "dense/kernel", "shape": [3, 2], "dtype": "float32"}]
    model = {
        "modelTopology": {"class_name": "Sequential", "config": {"name": "net", "layers": layers}},
        "weightsManifest": [{"paths": ["weights.bin"], "weights": weights}],
    }
    colours = ["blue", "red"]
    with zipfile.ZipFile(folder / "tm-my-image-model.zip", "w") as archive:
        archive.writestr("model.json", json.dumps(model))
        archive.writestr("metadata.json", json.dumps({"tmVersion": "2.4.7", "labels": colours}))
        archive.writestr("weights.bin", np.array([[-1, 1], [0, 0], [1, -1]], "<f4").tobytes())
    for name in colours:
        (folder / "colours" / name).mkdir(parents=True)
        Image.new("RGB", (32, 32), name).save(folder / "colours" / name / "1.jpg")
    return "tm-my-image-model.zip"


def jpeg_ls_dicom(path: Path) -> None:
    ramp = np.arange(0, 4096, 16, dtype=np.uint16).reshape(16, 16)
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(ramp, "MONOCHROME2", 12)
    scan.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLSLossless
    scan.PixelData = encapsulate([bytes(imagecodecs.jpegls_encode(ramp))])
    path.parent.mkdir(parents=True)
    scan.save_as(path, enforce_file_format=True)
