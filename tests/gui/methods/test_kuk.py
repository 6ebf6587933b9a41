from fissure import resources
from fissure.engine.jobs.method import Step
from tests.gui.by_name import by_name, try_method


def test_uncommon_patterns_in_the_window_and_on_one_image(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.run("Generate", "KuK by gradient", limit=2, rate=0.387, confirm_passes=200)
    assert user.chart("PCS–VRO map")
    assert {"LL", "HH", "LH", "HL"} <= set(user.shown("pattern"))

    user.click_thumbnail(0)
    panel = by_name(user)
    try_method(user, panel, Step.GENERATE, "KuK by gradient")
    outcomes, search, fitness = panel.shown.closeup
    assert "HL confirmed" in outcomes.text and panel.closeup.isVisible()
    assert len(search.series) == len(fitness.series) == 4


def test_on_a_costly_model_the_form_shows_the_sized_settings(user, digits_file, monkeypatch):
    monkeypatch.setattr("fissure.engine.models.parts._COSTLY_WORK", 0)
    monkeypatch.setattr("fissure.engine.models.parts._REFERENCE_WORK", 1)
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.go_to(Step.GENERATE)
    user.choose(user.panel.methods, "KuK")
    editors = user.panel.form.editors
    assert editors["most_seeds"].placeholderText() == "auto: 2"
    assert editors["limit"].text() == "" and not user.panel.form.changed()
