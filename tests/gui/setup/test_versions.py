import numpy as np

from fissure.engine.results.blocks import NextStep
from fissure.gui.results.charts.answers import NextStepCard
from fissure.gui.results.charts.cards import FindingCard
from tests.engine.workflows.audit import subjects
from tests.engine.workflows.compare_versions.test_versions import SHIFT, expected, write_model


def test_a_second_model_is_offered_the_first_ones_audit_and_its_regressions_are_a_click_away(
    user, tmp_path
):
    images, labels, _ = subjects.problem(400)
    np.savez(tmp_path / "d.npz", images=images, labels=labels)
    offer = user.space.setup.offer
    user.set_up(write_model(tmp_path / "v1.onnx", shift=SHIFT), tmp_path / "d.npz")
    assert not offer.isVisible()
    user.run("Audit", preset="quick", require="ordinary")
    audit = user.view.entry.info.id

    user.set_up(write_model(tmp_path / "v2.onnx"))
    assert "v1.onnx" in offer.text.text()
    user.click(offer.accept)
    user.settle()
    assert user.view.result.summary["earlier"]["audit"] == audit
    user.click(user.cards(FindingCard)[0])
    user.settle()
    assert set(user.shown("source")) == expected()[1]
    user.go_to("Set up")
    assert not offer.isVisible()


def test_a_next_step_is_taken_with_its_runs_model_and_not_the_chosen_one(user, tmp_path):
    images, labels, _ = subjects.problem(60)
    np.savez(tmp_path / "d.npz", images=images, labels=labels)
    user.set_up(write_model(tmp_path / "v1.onnx", shift=SHIFT), tmp_path / "d.npz")
    user.run("Attack", "FGSM", limit=10)
    attack = user.view.entry.info
    (tmp_path / "new").mkdir()
    user.set_up(write_model(tmp_path / "new" / "v1.onnx"))
    overview = user.bench.overview
    assert overview.chosen.model != attack.inputs.model
    assert len({overview.model_name(id) for id in overview.models}) == 2

    user.bench.show_run(attack.id)
    user.settle()
    step = next(block for block in user.view.result.blocks if isinstance(block, NextStep))
    user.click(user.cards(NextStepCard)[0].action)
    user.settle()
    assert user.bench.overview.chosen.model == attack.inputs.model
    assert user.panel.method.name == step.method and user.panel.form.isVisible()
