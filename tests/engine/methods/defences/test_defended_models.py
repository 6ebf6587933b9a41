"""The defences that yield a model."""

import cv2
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional as F

from fissure import resources
from fissure.engine.core.errors import UserError
from fissure.engine.methods.defences.distillation import sharpened
from fissure.engine.methods.defences.label_smoothing import smoothed_loss
from fissure.engine.methods.training.trainer import TrainingBatch
from fissure.engine.models.graph import Node
from fissure.engine.models.network import Network
from fissure.engine.project.project import Project
from tests.engine.methods.defences.driving import run, run_in_pieces
from tests.support import demo_network

BRIEF = {"attacked": 8, "epsilon": 0.3, "effort": "quick"}


@pytest.fixture(scope="module")
def pixels(digits):
    return torch.from_numpy(digits[0][:200, None] / np.float32(255))


def test_smoothing_gives_the_true_class_nine_tenths(demo, pixels):
    project, inputs = demo()
    model, labels = project.load_model(inputs.model), torch.arange(10)
    targets = torch.full((10, 10), 0.1 / 9).fill_diagonal_(0.9)
    ours = smoothed_loss(
        0.1, model, TrainingBatch(pixels[:10], labels, labels, 0, torch.Generator())
    )
    torch.testing.assert_close(ours, F.cross_entropy(model(pixels[:10]), targets))


def test_a_smoothed_model_is_never_sure_and_is_trained_once(demo, pixels):
    project, inputs = demo()
    with torch.device("meta"):
        id, result = run(project, inputs, "label-smoothing", start="model", epochs=4, **BRIEF)
    model, parent = (project.load_model(m) for m in (project.model_of_run(id), inputs.model))
    assert model.info.parent == inputs.model and result.summary["clean_accuracy"] > 0.9
    assert 0.6 < model.logits(pixels).softmax(1).amax(1).median() < 0.95
    torch.testing.assert_close(parent.logits(pixels), demo_network()(pixels), atol=1e-4, rtol=0)
    settings = BRIEF | {"start": "model", "epochs": 4, "epsilon": 0.5, "attacked": 1}
    again, _ = run(project, replace(inputs, limit=4), "label-smoothing", **settings)
    assert project.model_of_run(again) == project.model_of_run(id)


def test_distillation_hides_gradients_is_broken_anyway_and_resumes(demo, pixels):
    project, inputs = demo()
    inputs, settings = replace(inputs, limit=100), BRIEF | {"epochs": 3}
    with torch.device("meta"):
        id, result = run(project, inputs, "distillation", **settings)
    model, leaf = project.load_model(project.model_of_run(id)), pixels.clone().requires_grad_()
    logits = model(leaf)
    (textbook,) = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), leaf)
    assert (textbook.flatten(1).abs().amax(1) == 0).float().mean() > 0.3
    assert result.summary["clean_accuracy"] > 0.6 and result.summary["robust_accuracy"] == 0

    other, _ = demo()
    resumed, pieces = run_in_pieces(other, inputs, "distillation", 11, **settings)
    assert torch.equal(other.load_model(other.model_of_run(resumed))(pixels), logits)
    assert pieces.summary | {"model": 0} == result.summary | {"model": 0}


@pytest.mark.parametrize("ending", [[], [Node("Reshape", (12,), {"shape": [-1, 10]})]])
def test_sharpening_multiplies_the_logits_of_any_graph(demo, pixels, ending):
    project, inputs = demo()
    nodes = project.load_model(inputs.model).graph.nodes()
    nodes += [Node(node.op, (len(nodes),), node.args) for node in ending]
    sharp, plain = Network(sharpened(nodes, 20))(pixels), Network(nodes)(pixels)
    torch.testing.assert_close(sharp, 20 * plain, atol=1e-3, rtol=1e-4)


def test_a_repair_that_rounds_undoes_old_attacks_but_not_a_fresh_one(demo):
    project, inputs = demo()
    settings = {"transformation": "bit-depth", "bits": 1, "attacked": 8, "effort": "quick"}
    inputs = replace(inputs, limit=8)
    _, within_the_step = run(project, inputs, "input-transformation", epsilon=0.15, **settings)
    assert within_the_step.summary["transfer_accuracy"] > 0.6  # the original has 0
    _, across_it = run(project, inputs, "input-transformation", epsilon=0.55, **settings)
    assert across_it.summary["robust_accuracy"] == 0


def test_what_a_repaired_model_cannot_do_is_refused(demo):
    project, inputs = demo()
    inputs = replace(inputs, limit=1)
    id, _ = run(project, inputs, "input-transformation", transformation="crops", crops=2, **BRIEF)
    behind = replace(inputs, model=project.model_of_run(id))
    refusals = {"pixel-deflection": "already", "distillation": "trained", "uncertainty": "layers"}
    for method, words in refusals.items():
        with pytest.raises(UserError, match=words):
            run(project, behind, method)
    with pytest.raises(UserError, match=r"less than 0\.9"):
        run(project, inputs, "label-smoothing", smoothing=0.9)


def test_a_random_repair_is_stored_audited_and_fooled_by_saved_files(
    command, tmp_path, digits_file
):
    path, folder = tmp_path / "study.h5", tmp_path / "cases"
    made = command.json(
        *("run", "pixel-deflection", "--project", path, "--model", resources.DEMO_MODEL),
        *("--data", digits_file, "--limit", 12, "--set", "epsilon=0.3", "--set", "effort=quick"),
    )
    assert made["summary"]["repair"]["count"] == 20 and made["summary"]["robust_accuracy"] == 0
    on_it = ("--project", path, "--model", f"run:{made['run']}", "--limit", 12)
    attack = command.json("run", "pgd", *on_it, "--set", "epsilon=0.3")
    assert command("export", path, attack["run"], "--to", folder).status == 0
    audit = command("audit", *on_it[:-1], 4, "--set", "preset=quick", "--set", "epsilon=0.3")
    assert audit.status in (1, 3) and "goes through pixel deflection" in audit.out
    exporting = ("export", path, made["run"], "--to")
    assert "afresh" in command.json(*exporting, tmp_path / "m.onnx")["warnings"][0]
    assert "repair" in command.refused(*exporting, tmp_path / "m.safetensors")

    project = Project.open(path, read_only=True)
    model = project.load_model(project.model_of_run(made["run"]))
    project.file.close()
    files = list(folder.glob("*/*.png"))
    assert len(files) == 12 and attack["summary"]["robust_accuracy"] == 0
    for file in files:
        image = torch.from_numpy(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE))[None, None] / 255
        assert model.logits(image).argmax() != int(file.parent.name)


def test_on_a_costly_model_only_the_last_block_learns_within_the_minutes(demo, all_costly):
    project, inputs = demo()
    id, _ = run(
        project, replace(inputs, limit=1), "label-smoothing", start="model", epochs=1, **BRIEF
    )
    assert project.run_info(id).params["minutes"] == 10
    models = (project.load_model(one) for one in (inputs.model, project.model_of_run(id)))
    same = [torch.equal(*pair) for pair in zip(*(m.parameters() for m in models), strict=True)]
    assert all(same[:6]) and not any(same[6:])
