"""The photo demo must keep the weakness that the manual describes."""

from fissure.engine.app.demo import PHOTO_DEMO
from fissure.engine.app.setup.descriptions import open_guesses, warnings
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from tests.support import CPU, demo_project


def test_nothing_is_guessed_and_the_night_shift_is_found_to_be_weak():
    project, inputs = demo_project(PHOTO_DEMO.data, subject=PHOTO_DEMO)
    assert not open_guesses(project, inputs) and not warnings(project, inputs)
    run = runner.start(project, "slices", {}, inputs)
    worst = finish(runner.execute(project, run, CPU)).summary["slices"][0]
    assert worst["name"] == "shift = night"
    assert worst["accuracy"] < 0.6 and worst["rest_accuracy"] > 0.95
