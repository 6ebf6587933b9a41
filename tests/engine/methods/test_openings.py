"""A result's opening sentence says no more than the evidence under it."""

import numpy as np
import pytest
import torch
from torch import nn

import fissure
from fissure.engine.results.blocks import Gist, NextStep
from tests.engine.methods.attacks.harness import small_case
from tests.engine.workflows.audit import subjects
from tests.support import plain

IMAGES, LABELS, _ = subjects.problem(100)
STRONGER = "a stronger attack may"


def gist(run):
    (found,) = subjects.blocks(run, Gist)
    return found.text


def run(method, labels=LABELS, *, hidden=False, **settings):
    return fissure.run(
        method, subjects.model(hidden), fissure.load_data(IMAGES, labels), **settings
    )


@pytest.mark.parametrize("method", ["fgsm", "corruptions"])
def test_without_labels_it_says_what_right_means(method):
    assert "no labels" in gist(run(method, None, limit=4))
    assert "no labels" not in gist(run(method, limit=4))


def test_accuracy_on_another_runs_images_is_not_taken_for_that_on_the_originals():
    scored = fissure.run("accuracy", inputs=run("fgsm", epsilon=0.3, limit=8))
    assert gist(scored) == "The model is right on 0 of 8 images that another run changed."
    scored = fissure.run("accuracy", inputs=run("fgsm", None, epsilon=0.3, limit=8))
    assert "right" not in gist(scored)


def test_a_weak_attack_owns_up_unless_it_turned_every_image():
    assert STRONGER in gist(run("square", epsilon="20/255", queries=20))
    assert STRONGER not in gist(run("square", epsilon=1, queries=200, limit=4))
    assert STRONGER not in gist(run("pgd", epsilon="20/255"))


def test_images_of_the_class_aimed_at_are_not_called_mistakes():
    case = small_case(count=1)
    text = case.run("fgsm", target=int(case.labels[0])).blocks[0].text
    assert "class aimed at" in text


def test_a_model_that_is_never_right_is_not_called_hard_to_fool():
    wrong = 1 - subjects.network()(torch.tensor(IMAGES / 255).float()).argmax(1).numpy()
    (step,) = subjects.blocks(run("fgsm", wrong), NextStep)
    assert step.method == "data-check"
    settings = {"generators": "fgsm", "steps": 1, "rate": 0.4, "limit": 4}
    searches = run("compare-generators", wrong, hidden=True, **settings)
    assert gist(searches).startswith("No image that the model gets right")


class _Blind(nn.Module):
    """It gives the same answers, but no gradients."""

    def __init__(self):
        super().__init__()
        self.inner = subjects.network()

    def forward(self, images):
        return self.inner(torch.from_numpy(np.clip(images.numpy(), 0, 1)))


def test_a_second_model_does_not_seem_better_for_being_useless_or_for_hiding_its_gradients():
    constant = subjects.network()
    constant[1].bias.data[0] = 100
    settings = {"epsilon": 0.2, "effort": "quick", "attacked": 30}
    assert "of no use" in gist(run("compare", against=plain(constant), **settings))
    assert "harder to fool is not known" in gist(
        run("compare", against=plain(_Blind()), **settings)
    )


def test_a_defence_that_held_is_not_said_to_hold_against_any_attack():
    settings = {"images": 20, "knowing_images": 4, "knowing_steps": 3, "epsilon": "2/255"}
    matrix = run("defence-matrix", defences="feature-squeezing", effort="quick", **settings)
    assert STRONGER in gist(matrix)
