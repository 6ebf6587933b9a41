"""Folders that the transformers library saved, against that library's own answers."""

import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file, save_file
from transformers import AutoImageProcessor

from fissure.engine.app.window.dropped_files import sort_dropped
from fissure.engine.core.errors import UserError
from fissure.engine.data.pixels import fitted
from fissure.engine.importers.transformers.families import FAMILIES
from fissure.engine.importers.transformers.processor import read_pipeline
from tests.engine.importers.transformers.support import SIDE, opened, tiny

NAMES = tuple("abcdefghijkl")  # more than ten, so that the JSON lists them out of order
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*_):
        pytest.fail("A folder was opened, and the network was used.")

    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(scope="module")
def saved_vit(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("vit"), tiny("vit", names=NAMES)
    network.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": SIDE}))
    return folder, network


@pytest.fixture
def folder(saved_vit, tmp_path):
    return shutil.copytree(saved_vit[0], tmp_path / "vit")


def change(path, settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_same_logits(candidate, network):
    images = torch.randn(5, 3, SIDE, SIDE)
    expected = network(images).logits
    error = (candidate.network(images) - expected).abs().max()
    assert error < 0.01 * expected.std(0).mean()


@pytest.mark.parametrize(
    ("kind", "suffix"), [*((kind, "") for kind in FAMILIES), ("deit", "WithTeacher")]
)
def test_each_family_gives_the_library_s_logits(kind, suffix, tmp_path):
    network = tiny(kind, suffix)
    network.save_pretrained(tmp_path)
    assert_same_logits(opened(tmp_path), network)


def test_what_the_files_state_is_declared_and_nothing_is_printed(folder, capfd):
    candidate = opened(folder)
    assert candidate.class_names == NAMES
    assert candidate.preprocessing.mean == candidate.preprocessing.std == (0.5, 0.5, 0.5)
    assert candidate.framing_stated and not candidate.assumed and not candidate.warnings
    assert capfd.readouterr() == ("", "")


def test_tensors_keep_the_names_that_they_have_in_the_file(folder):
    origins = {name for node in opened(folder).network.nodes() for name in node.origins.values()}
    assert origins == load_file(folder / "model.safetensors").keys()


def test_pickled_weights_are_read_and_not_run(folder, saved_vit):
    class Trap:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    tensors = load((folder / "model.safetensors").read_bytes())
    torch.save(tensors | {"note": Trap()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_logits(opened(folder), saved_vit[1])
    assert not (folder / "ran").exists()


def test_settings_that_would_load_other_things_are_not_passed_on(folder, saved_vit):
    elsewhere = "someone/kernel"
    keys = ["attn_implementation", "_attn_implementation", "transformers_weights", "_name_or_path"]
    change(folder / "config.json", dict.fromkeys(keys, elsewhere))
    assert_same_logits(opened(folder), saved_vit[1])


def test_the_folder_or_its_files_can_be_dropped(folder):
    assert sort_dropped([folder]).model == folder
    together = sort_dropped(sorted(folder.iterdir()))
    assert (together.model, together.data) == (folder / "model.safetensors", None)
    assert opened(together.model).class_names == NAMES


def test_what_is_not_stated_is_left_to_be_inferred(folder):
    (folder / "preprocessor_config.json").unlink()
    change(folder / "config.json", {"id2label": {n: f"LABEL_{n}" for n in range(len(NAMES))}})
    candidate = opened(folder)
    assert (candidate.preprocessing, candidate.framing_stated) == (None, False)
    assert (candidate.input_shape, candidate.class_names) == ((3, SIDE, SIDE), ())
    assert "no preprocessor_config.json" in candidate.warnings[0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("vit", {"size": 24}),
        ("vit", {"size": {"height": 16, "width": 24}, "resample": 1, "do_normalize": False}),
        ("vit", {"size": 24, "do_rescale": False, **STATISTICS}),
        ("vit", {"size": 32, "crop_size": 24, "feature_extractor_type": "DeiTFeatureExtractor"}),
        ("swin", {"size": 24, "resample": 3, "image_processor_type": "ViTImageProcessorFast"}),
        ("resnet", {"size": 28, "crop_pct": 0.875, **STATISTICS}),
        ("convnextv2", {"size": {"shortest_edge": 38}, "crop_pct": 0.94}),
        ("convnext", {"size": 384, "crop_pct": 0.875}),
        ("mobilenet_v1", {}),
        ("mobilenet_v2", {"size": {"shortest_edge": 32}, "crop_size": 24, "image_std": 0.25}),
        ("efficientnet", {"size": 24, "resample": 0, **STATISTICS}),
        ("efficientnet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, **STATISTICS}),
        ("efficientnet", {"size": 32, "do_center_crop": True, "crop_size": 24, "include_top": 0}),
        ("mobilevit", {"size": 32, "crop_size": 24}),
        ("dinov2", {"size": {"shortest_edge": 32}, "crop_size": 28}),
        ("deit", {"size": 27, "crop_size": 24}),  # a margin of 1.5
        ("beit", {"size": 24}),
    ],
)
def test_images_are_prepared_as_the_library_prepares_them(kind, settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    photo = np.random.default_rng(0).integers(0, 256, (60, 97, 3), np.uint8)
    theirs = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    expected = theirs(Image.fromarray(photo))["pixel_values"][0]

    pipeline = read_pipeline(tmp_path, {"model_type": kind})
    steps = pipeline.preprocessing
    pixels = fitted(photo[None], pipeline.shape, pipeline.fit)[0] / 255
    pixels = pixels[::-1] if steps.channels == "bgr" else pixels
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (steps.mean, steps.std))
    assert np.allclose((pixels * steps.scale - mean) / std, expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_resize": False},
        {"resample": 5},
        {"size": {"shortest_edge": SIDE}},
        {"size": 16, "do_center_crop": True, "crop_size": SIDE},
        {"image_processor_type": "SomeoneElsesImageProcessor"},
    ],
)
def test_resizing_that_cannot_be_followed_is_a_guess_and_is_said(settings, folder):
    change(folder / "preprocessor_config.json", settings)
    candidate = opened(folder)
    assert not candidate.framing_stated and "a guess" in candidate.warnings[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["DetrForObjectDetection"]}, "an object detector"),
        ({"architectures": ["BeitForSemanticSegmentation"]}, "a segmenter"),
        ({"architectures": ["BertForSequenceClassification"]}, "a text model"),
        ({"architectures": ["ViTModel"]}, "backbone without a classification head"),
        ({"model_type": "cvt", "architectures": ["CvtForImageClassification"]}, "reads only"),
        ({"auto_map": {"AutoModelForImageClassification": "own.Net"}}, "code of its own"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
        ({"hidden_size": 4}, "another shape"),
        ({"hidden_size": 60_000}, "too few"),
        ({"num_hidden_layers": 0}, "has no place"),
        ({"num_hidden_layers": 10**9}, "past a limit"),
        ({"id2label": {"0": "cat", "1": "dog"}}, "classifier.bias has another shape"),
        ({"id2label": {"1": "cat", "2": "dog"}}, "from 0 without a gap"),
        ({"hidden_act": "os.system"}, "could not be read"),
        ({"model_type": ["vit"]}, "could not be read"),
    ],
)
def test_other_and_mismatched_configurations_are_refused(settings, message, folder):
    change(folder / "config.json", settings)
    with pytest.raises(UserError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 10**6}, "past a limit"),
        ({"size": 48}, "does not take 48×48"),
        ({"image_std": [0, 1, 1]}, "impossible"),
        ({"image_processor_type": "ConvNextImageProcessor", "crop_pct": 87.5}, "impossible"),
        ({"size": "large"}, "could not be read"),
    ],
)
def test_impossible_processors_are_refused(settings, message, folder):
    change(folder / "preprocessor_config.json", settings)
    with pytest.raises(UserError, match=message):
        opened(folder)


def test_a_missing_head_is_not_made_up(folder):
    tensors = load((folder / "model.safetensors").read_bytes())
    tensors["head.weight"] = tensors.pop("classifier.weight")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"classifier\.weight is missing"):
        opened(folder)


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_file_that_is_cut_short_is_named(name, folder):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match=f"^{name}.*cut short"):
        opened(folder)


def test_the_library_is_not_loaded_to_recognise_a_folder(folder):
    probe = (
        "import sys, pathlib; from fissure.engine.importers.registry import is_model\n"
        "assert is_model(pathlib.Path(sys.argv[1])) and 'transformers' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", probe, folder]).returncode == 0
