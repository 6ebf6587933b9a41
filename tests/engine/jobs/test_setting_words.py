from fissure.engine.catalogue import method_named
from fissure.engine.jobs.run_info import Inputs, RunInfo
from fissure.engine.jobs.setting_words import differences


def test_a_run_from_before_a_setting_is_told_apart_only_from_one_that_changed_it():
    def told_apart(*settings):
        runs = [
            RunInfo(id=str(id), method="accuracy", params=params, seed=0, inputs=Inputs())
            for id, params in enumerate(settings)
        ]
        return list(differences(runs, {"accuracy": method_named("accuracy").fields}).values())

    assert told_apart({}, {"alarm_threshold": 0.5}) == ["", ""]
    assert told_apart({}, {"alarm_threshold": 0.2}) == [
        "alarm threshold 0.5",
        "alarm threshold 0.2",
    ]
