from fissure import resources
from fissure.engine.jobs.method import Step
from tests.gui.by_name import by_name, try_method


def test_a_fuzzer_fills_the_gallery_and_runs_on_one_image_too(user, digits_file):
    user.set_up(resources.DEMO_MODEL, digits_file)
    user.run("Generate", "DeepXplore", limit=6, steps=60)
    assert user.chart("Distinct seeds broken") and user.chart("Neuron coverage")
    assert user.shown("success").all() and user.shown("relative_distance").max() < 0.5

    user.click_thumbnail(0)
    panel = by_name(user)
    try_method(user, panel, Step.GENERATE, "DeepHunter")
    findings, *_, coverage = panel.shown.closeup
    assert findings.detail.startswith("in 200 tries") and coverage.title == "KMNC coverage"
    assert panel.closeup.isVisible()
