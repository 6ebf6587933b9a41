import numpy as np
import pytest
import torch

from fissure import resources
from fissure.engine import catalogue
from fissure.engine.app.setup import descriptions
from fissure.engine.app.setup.request import Request, first_inputs, set_up
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.importers.pytorch.user_code.reader import from_module
from fissure.engine.jobs import runner
from fissure.engine.models.info import ModelInfo, ModelOptions
from fissure.engine.project.project import Project
from tests.engine.data.samples import encoded, write
from tests.support import demo_network

CPU = torch.device("cpu")


def bring(project, **request):
    return finish(set_up(project, Request(**request), first_inputs(project), CPU))


def summary(project, method, inputs, **settings):
    run = runner.start(project, catalogue.method_named(method).name, settings, inputs)
    return finish(runner.execute(project, run, CPU)).summary


def predictions(images):
    return demo_network()(torch.from_numpy(images[:, None] / 255).float()).argmax(1).numpy()


@pytest.fixture
def loose(tmp_path, digits):
    return write(tmp_path / "loose", {f"{n:02}.png": encoded(digits[0][n]) for n in range(12)})


def test_unlabelled_images_take_the_predictions_and_say_so(tmp_path, loose, digits):
    project = Project.open(tmp_path / "p.h5")
    inputs = bring(project, model=resources.DEMO_MODEL, data=loose, options=ModelOptions(scale=1))
    finish(project.file.save())
    project.file.close()
    project = Project.open(tmp_path / "p.h5", read_only=True)
    images = project.data_images(inputs.data, inputs.model, None)
    assert np.array_equal(images.labels, predictions(digits[0][:12]))
    assert any("own predictions" in text for text in descriptions.warnings(project, inputs))
    assert summary(project.scratch(), "accuracy", inputs)["accuracy"] == 1
    project.file.close()


def test_other_settings_predict_their_own_labels(loose):
    project = Project()
    first = bring(project, model=resources.DEMO_MODEL, data=loose, options=ModelOptions(scale=1))
    second = bring(project, options=ModelOptions(mean=(30.0,)))
    labels = [project.data_images(first.data, i.model, None).labels for i in (first, second)]
    assert not np.array_equal(*labels)
    assert summary(project, "accuracy", second)["accuracy"] == 1


def test_nothing_is_learnt_from_unlabelled_images(loose):
    project = Project()
    with pytest.raises(UserError, match="no labels"):
        bring(project, train_data=loose)
    assert project.ids("data") == []


class Shifted(torch.nn.Module):
    """Wants pixels of 0..255, and sees only black in pixels of 0..1."""

    def __init__(self):
        super().__init__()
        self.network = demo_network()

    def forward(self, images):
        return self.network(torch.relu(images - 20) / 235)


@pytest.mark.parametrize("labelled", [True, False])
def test_preprocessing_is_detected_again_after_images_that_said_nothing(digits, labelled):
    project = Project()
    blank = np.zeros_like(digits[0])
    wrong = from_arrays("blank", blank, digits[1] if labelled else None, "evaluation")
    first = bring(project, model=from_module(Shifted()), data=wrong)
    assert project.model_info(first.model).preprocessing.scale == 1
    second = bring(project, data=from_arrays("digits", *digits, "evaluation"))
    assert project.model_info(second.model).preprocessing.scale == 255
    assert summary(project, "accuracy", second)["accuracy"] > 0.95
    assert not any("guessing" in text for text in descriptions.warnings(project, second))


def test_the_same_file_again_is_the_stored_model(digits, digits_file):
    project = Project()
    first = bring(project, model=resources.DEMO_MODEL, data=digits_file)
    assert bring(project, model=resources.DEMO_MODEL, data=digits_file) == first
    edited = bring(project, options=ModelOptions(mean=(0.05,)))
    fewer = from_arrays("fewer", digits[0][:150], digits[1][:150], "evaluation")
    assert bring(project, model=resources.DEMO_MODEL, data=fewer).model == edited.model
    assert len(project.ids("models")) == 2


def test_a_sorted_array_is_stored_with_its_roles_and_its_note(digits):
    order = np.argsort(digits[1], kind="stable")
    project, images = Project(), digits[0][order]
    data = from_arrays("sorted", images, digits[1][order], "evaluation")
    inputs = bring(project, model=resources.DEMO_MODEL, data=data)
    calibration = project.data_images(inputs.data, inputs.model, "calibration")
    assert set(calibration.labels) == set(range(10))
    assert np.array_equal(np.rint(calibration.images()[:, 0] * 255), images[calibration.source])
    marked = project.records.array(f"data/{inputs.data}/info", "calibration")
    assert np.flatnonzero(marked).tolist() == sorted(calibration.source)
    assert any("sorted by class" in text for text in descriptions.assumptions(project, inputs))


def test_facts_name_checks_and_what_is_not_available():
    info = ModelInfo(
        name="m",
        architecture="ONNX",
        input_shape=(1, 8, 8),
        class_names=("a", "b"),
        capabilities=("gradients",),
        notes=("It matches its runtime.",),
    )
    found = dict(descriptions.model_facts(info))
    assert found["Checked"] == "It matches its runtime."
    assert "retraining" in found["Not available"] and "gradients" not in found["Not available"]
    assert "stretched" in found["Other sizes"]
