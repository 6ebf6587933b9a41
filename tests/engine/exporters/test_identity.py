"""A report names a model so that an exported file can be checked against it."""

import hashlib
import re

import onnx
import pytest
import torch
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fissure
from fissure import resources
from fissure.engine.core.progress import finish
from fissure.engine.data.shapes import Fit
from fissure.engine.exporters.onnx import to_onnx
from fissure.engine.importers.candidate import Candidate
from fissure.engine.importers.onnx.makers import with_maker
from fissure.engine.models.checksum import model_checksum
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.graph import INPUT, GraphBuilder
from fissure.engine.models.info import ModelInfo, Preprocessing
from fissure.engine.models.input_transforms.settings import Jpeg
from fissure.engine.models.network import Network
from tests.engine.exporters.test_model_export import Unusual
from tests.support import plain

SOURCE = hashlib.sha256(resources.DEMO_MODEL.read_bytes()).hexdigest()
BRIEF = ("--limit", 4, "--set", "effort=quick", "--set", "attacked=1")


def metadata(path):
    if path.suffix == ".onnx":
        return {one.key: one.value for one in onnx.load(path).metadata_props}
    with safe_open(path, "pt") as file:
        return file.metadata()


def tamper(path):
    """Changes one weight and keeps the metadata, as a tool would."""
    if path.suffix == ".onnx":
        model = onnx.load(path)
        last = model.graph.initializer[-1]
        last.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(last) * 2, last.name))
        onnx.save(model, path)
    else:
        tensors, kept = {k: t.clone() for k, t in load_file(path).items()}, metadata(path)
        next(iter(tensors.values())).mul_(2)
        save_file(tensors, path, kept)


@pytest.mark.parametrize(
    ("method", "suffix"), [("retrain", ".safetensors"), ("input-transformation", ".onnx")]
)
def test_a_report_and_an_export_agree(method, suffix, command, digits_file, tmp_path):
    project, file, page = tmp_path / "p.h5", tmp_path / f"m{suffix}", tmp_path / "r.html"
    given = ["--model", resources.DEMO_MODEL, "--data", digits_file, *BRIEF]
    if method == "retrain":
        given += ["--train-data", resources.DEMO_TRAIN, "--set", "mixup=true"]
        given += ["--set", "epochs=1", "--set", "training_images=32"]
    made = command.json("run", method, "--project", project, *given)["run"]
    later = ("--project", project, "--model", f"run:{made}", "--limit", 4, "--report", page)
    command.json("run", "accuracy", *later)
    (reported,) = re.findall(r"Model checksum\W.*?([0-9a-f]{64})", page.read_text("utf-8"))
    assert reported != SOURCE and SOURCE in page.read_text("utf-8")

    told, held = command.json("export", project, made, "--to", file), metadata(file)
    assert told["model_checksum"] == held["model_checksum"] == reported
    assert told["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert held["source_sha256"] == SOURCE
    digest = held["seal"].rpartition(":")[2]
    zeroed = file.read_bytes().replace(digest.encode(), b"0" * 64)
    assert hashlib.sha256(zeroed).hexdigest() == digest

    check = ("check", "--model", file, "--data", digits_file, "--limit", 4)
    check += ("--arch", "lenet5") * (suffix == ".safetensors")
    assert f"{reported}, and it has not changed" in str(command.json(*check)["checked"])
    tamper(file)
    changed = command.json(*check)
    assert reported not in str(changed["checked"])
    assert f"{reported}, but it has changed" in str(changed["warnings"])


def test_exported_weights_come_back_with_their_preprocessing(command, digits_file, tmp_path):
    project, file, data = tmp_path / "p.h5", tmp_path / "m.safetensors", ("--data", digits_file)
    given = ("--model", resources.DEMO_MODEL, "--scale", 1, "--mean", 0.11, "--std", 0.29)
    command.json("run", "accuracy", "--project", project, *given, *data, "--limit", 4)
    command.json("export", project, 1, "--to", file)
    found = command.json("check", "--model", file, *data, "--arch", "lenet5", "--limit", 4)
    assert "mean 0.11; std 0.29" in str(found["assumed"])
    assert "weights alone" in str(found["checked"])


@pytest.mark.parametrize("stated", [True, False])
def test_an_export_states_its_resizing_unless_that_was_a_guess(stated):
    fit = Fit("crop", 0.875, "bicubic")
    model = small(fit=fit, framing_stated=stated, filter_stated=stated)
    document = onnx.load_from_string(finish(to_onnx(model, torch.rand(2, 1, 1, 2))))
    found = with_maker(Candidate(model.network, (1, 1, 2), ""), document)
    assert (found.fit == fit, found.framing_stated, found.filter_stated) == (stated,) * 3


def small(weight=1.0, slope=0.1, **info):
    graph = GraphBuilder()
    scores = graph.linear(graph.add("Reshape", INPUT, shape=[-1, 2]), weight * torch.eye(2), None)
    network = Network(graph.finish(graph.add("LeakyReLU", scores, negative_slope=slope)))
    usual = ModelInfo(name="a", architecture="", input_shape=(1, 1, 2), class_names=("x", "y"))
    return Classifier(network, replace(usual, **info))


def test_the_checksum_follows_what_decides_the_scores():
    others = small(weight=1 + 2**-23), small(slope=0.2), small(repair=Jpeg(75))
    others += small(repair=Jpeg(74)), small(preprocessing=Preprocessing(255))
    others += (small(class_names=("y", "x")),)
    assert len({model_checksum(model) for model in (small(), *others)}) == 7
    readings = (small(sha256=SOURCE, preprocessing=Preprocessing(scale)) for scale in (1, 255))
    assert len(set(map(model_checksum, readings))) == 2, "one file, read in two ways"
    assert model_checksum(small(name="b", parent="1", notes=("c",))) == model_checksum(small())


def test_what_goes_into_the_checksum_stays_as_signed_reports_have_it():
    described = (
        b'[[1,1,2],{"channels":"rgb","mean":[0.0],"scale":1.0,"std":[1.0]},'
        b'{"kind":"jpeg","quality":75},["x","y"]]'
        b'["Reshape",[0],{"shape":[-1,2]}]'
        b'["Linear",[1],{"bias":false,"in_features":2,"out_features":2}]["weight",[2,2]]'
        + torch.eye(2).numpy().astype("<f4").tobytes()
        + b'["LeakyReLU",[2],{"negative_slope":0.1}]'
    )
    assert model_checksum(small(repair=Jpeg(75))) == hashlib.sha256(described).hexdigest()


def test_a_model_without_a_file_or_layers_has_a_checksum_too(tmp_path):
    torch.manual_seed(0)
    data = fissure.load_data(torch.randint(256, (6, 3, 16, 16)) / 255, [0, 1, 2] * 2)
    run = fissure.run("accuracy", plain(Unusual().eval()), data)
    run.export(tmp_path / "m.onnx")
    run.report(tmp_path / "r.html")
    assert metadata(tmp_path / "m.onnx")["model_checksum"] in (tmp_path / "r.html").read_text(
        "utf-8"
    )
