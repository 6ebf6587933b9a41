"""What holds for every method, present and future."""

import inspect
import json

import pytest

import fissure
from fissure.engine.catalogue import method_named
from fissure.engine.core.records import to_json
from tests.every_method import METHODS, Everything
from tests.formats.public_names import released, summary_keys
from tests.plain_words import opening_faults, unlike_decimals
from tests.pretend_gpu import PretendGpu


@pytest.fixture(scope="module")
def everything():
    return Everything()


@pytest.mark.parametrize("name", METHODS)
def test_it_runs_on_a_gpu_keeps_its_summary_keys_and_opens_plainly(name, everything):
    with PretendGpu("mps") as gpu:  # Apple's has all of CUDA's rules, and more
        run = everything.run(name, gpu.device)
    assert not gpu.faults
    result = everything.project.result(run)
    assert everything.project.run_info(run).complete and result.blocks
    assert json.loads(to_json(result.summary))
    assert set(released("summaries").get(name, ())) - summary_keys(result.summary) == set()
    assert [*opening_faults(result), *unlike_decimals(result)] == []


@pytest.mark.parametrize("name", METHODS)
def test_no_key_clashes_with_an_argument_of_run(name):
    keys = {field.key for field in method_named(name).fields}
    assert not keys & set(inspect.signature(fissure.run).parameters)
