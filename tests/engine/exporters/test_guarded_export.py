"""ONNX Runtime, given only the file, must flag the images that the run flagged."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fissure
from fissure import resources
from fissure.engine.app.export.runs import export_run
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.core.wording import percent
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.results.columns import join_columns
from tests.engine.methods.detection.mutation.test_methods import run
from tests.engine.methods.photo_models import photo_case, quantised_case
from tests.support import demo_network, plain

BRIEFLY = {"knowing_images": 0, "attacks": "deepfool", "attack_images": 6}
MUTANTS = {"count": 30, "alpha": 0.4, "beta": 0.4, "baselines": False}


def export(case, made, path):
    case.project.scratch = lambda: case.project  # a view would not know the test's model
    finish(export_run(case.project, made, path))


def assert_same_flags(path, images, columns):
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    assert [one.name for one in session.get_outputs()] == ["logits", "score", "flagged"]
    assert 0 < columns["flagged"].sum() < len(images)
    for size in (1, len(images)):
        parts = [session.run(None, {"images": part.numpy()}) for part in images.split(size)]
        logits, score, flagged = map(np.concatenate, zip(*parts, strict=True))
        assert np.array_equal(logits.argmax(1), columns["prediction"])
        assert np.array_equal(flagged, columns["flagged"])
        np.testing.assert_allclose(score, columns["score"], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "method", "settings"),
    [
        ("residual", "mutation-detect", MUTANTS | {"layers": "last-block"}),
        ("tokens", "mutation-detect", MUTANTS | {"layers": "last-block"}),
        ("residual", "mutation-detect", MUTANTS | {"layers": "last-block", "operator": "NS"}),
        ("dense", "mutation-detect", MUTANTS),
        ("residual", "feature-squeezing", {"false_alarms": 0.3}),
    ],
)
def test_the_file_flags_what_the_run_flagged(kind, method, settings, tmp_path):
    # With fewer images, the run's flags would be those of each fold's own detector.
    case, path = photo_case(kind, 100), tmp_path / "guarded.onnx"
    made, result = run(case, method, **BRIEFLY, **settings)
    export(case, made, path)
    sets = [case.project.stage_images(SetRef(shown.key)) for shown in result.sets]
    images = torch.from_numpy(np.concatenate([one.images() for one in sets]))
    assert_same_flags(path, images, join_columns([one.table() for one in sets]))
    if settings.get("layers") == "last-block" and "operator" not in settings:
        body = next(node for node in onnx.load(path).graph.node if node.op_type == "Scan")
        assert "Conv" not in {node.op_type for node in body.attribute[0].g.node}


def test_the_command_says_what_the_detector_achieved(command, digits_file, tmp_path):
    project, path = tmp_path / "p.h5", tmp_path / "guarded.onnx"
    given = ("--project", project, "--model", resources.DEMO_MODEL, "--data", digits_file)
    knowing = ("--set", "knowing_images=2", "--set", "knowing_steps=3", "--set", "attacks=fgsm")
    made = command.json("run", "feature-squeezing", *given, "--limit", 20, *knowing)
    (said,) = command.json("export", project, made["run"], "--to", path)["warnings"]
    assert f"it flags {percent(made['summary']['false_alarm_rate'])}" in said
    assert "knows it got through on" in said and "3.00 times" in said
    facts = {one.key: one.value for one in onnx.load(path).metadata_props}
    assert float(facts["threshold"]) == made["summary"]["threshold"] and facts["measured"] in said


def test_a_quantised_model_and_an_unfinished_run_are_refused(tmp_path):
    case = quantised_case()
    with pytest.raises(UserError, match="Resume it first"):
        export(case, case.start("feature-squeezing"), tmp_path / "g.onnx")
    made = run(case, "feature-squeezing", **BRIEFLY)[0]
    with pytest.raises(UserError, match="its own runtime"):
        export(case, made, tmp_path / "g.onnx")
    assert not any(tmp_path.iterdir())


def test_bit_depth_reduction_goes_in_front_of_the_model(digits, tmp_path):
    data = fissure.load_data(digits[0][:12], digits[1][:12])
    brief = {
        "transformation": "bit-depth",
        "bits": 1,
        "attacked": 1,
        "effort": "quick",
        "epsilon": 0.001,
    }
    fissure.run("input-transformation", plain(demo_network()), data, **brief).export(
        tmp_path / "m.onnx"
    )
    images = torch.tensor(digits[0][:5, None]) / 255
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"images": images.numpy()}
    )
    np.testing.assert_allclose(logits, demo_network()(images.round()).detach(), atol=1e-4)
