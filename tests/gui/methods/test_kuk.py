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
