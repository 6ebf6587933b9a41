"""Compares all that two runs have found."""

import numpy as np

from fissure.engine.jobs.run_info import SetRef


def stored(project, run):
    result = project.result(run)
    found = {key: value for key, value in result.summary.items() if isinstance(value, int | float)}
    for number, shown in enumerate(result.sets):
        table = project.stage_images(SetRef(shown.key)).table()
        found |= {f"{column} of set {number}": values for column, values in table.items()}
    return {key: np.asarray(values) for key, values in found.items() if "second" not in key}


def assert_alike(found, expected):
    assert found and found.keys() == expected.keys()
    for key, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[key], values, rtol=0.01, atol=1e-3, err_msg=key)
        else:
            np.testing.assert_array_equal(found[key], values, err_msg=key)
