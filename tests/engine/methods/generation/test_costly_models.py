"""The generators' short cuts. The demo's LeNet-5 is made to count as a costly model."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import method_named
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.generation.fuzzers.base import normalised
from fissure.engine.methods.generation.fuzzers.fol_fuzz import ascent, first_order_ascent
from fissure.engine.methods.generation.kuk.margins import smooth_vro
from fissure.engine.methods.generation.seeds import least_sure
from fissure.engine.models import parts
from fissure.engine.results.blocks import Gist, NextStep, Note
from fissure.engine.workflows.papers.reproduce import ReproduceParams
from fissure.engine.workflows.plans.schedule import schedule_of
from tests.engine.methods.attacks.harness import grid_images, seeded
from tests.engine.methods.generation.fuzzers.support import FUZZERS, small_network
from tests.support import CPU, demo_network, demo_project

RATE = 0.4


@pytest.fixture(scope="module")
def demo(digits_file):
    return demo_project(digits_file, limit=40)


@pytest.fixture
def costly(demo, monkeypatch):
    monkeypatch.setattr(parts, "_COSTLY_WORK", 0)
    monkeypatch.setattr(parts, "_REFERENCE_WORK", 1)
    return demo


def executed(project, inputs, name, **settings):
    result = finish(runner.execute(project, runner.start(project, name, settings, inputs), CPU))
    return result, [project.stage_images(SetRef(shown.key)) for shown in result.sets]


def notes(result):
    return " ".join(block.text for block in result.blocks if isinstance(block, Note))


def test_seeds_go_by_their_margin_with_copies_and_then_errors_last():
    margins = np.array([3, -1, 0.5, 0.6, 2], np.float32)
    logits = np.stack([margins, 0 * margins], 1)
    order = least_sure(logits, np.zeros(5, int), np.array([0, 1, 2, 2, 4]))
    assert order.tolist() == [2, 4, 0, 3, 1]


def test_the_genetic_search_changes_the_least_sure_seeds_in_blocks(costly):
    result, sets = executed(*costly, "kuk", rate=RATE, pattern="HL", most_seeds=3, generations=8)
    project, inputs = costly
    given = project.data_images(inputs.data, inputs.model, "evaluation").head(40)
    chances = demo_network()(torch.from_numpy(given.images())).double().softmax(1).detach().numpy()
    narrowest = np.where(chances.argmax(1) == given.labels, chances.max(1), 2).argsort()[:3]
    assert set(np.concatenate([images.source for images in sets])) == set(given.source[narrowest])
    assert (result.summary["seeds"], result.summary["passed_over"]) == (3, 37)
    assert result.summary["confirmed"] >= 1
    corners = torch.from_numpy(sets[0].images())[:, 0, :3, :3].flatten(1)  # black in the seeds
    assert (corners == corners[:, :1]).all()
    assert all(label in notes(result) for label in ("“Most seeds”", "“Grid”", "“Placement”"))


@pytest.mark.parametrize("name", FUZZERS)
def test_each_fuzzer_finds_errors_in_a_sample_and_says_how_to_get_more(name, costly):
    gradient = "step_rule" in {field.key for field in method_named(name).fields}
    result, (found,) = executed(*costly, name, **({"steps": 12} if gradient else {}))
    assert (result.summary["images"], result.summary["passed_over"]) == (8, 32)
    answers = demo_network()(torch.from_numpy(found.images())).argmax(1)
    assert (answers.numpy() != found.labels).all() and result.summary["skipped"] == 0
    gist, step = result.blocks[:2]
    assert isinstance(gist, Gist) and isinstance(step, NextStep)
    assert f"{len(set(found.source))} of the {result.summary['seeds']} " in gist.text
    assert "“Most seeds”" in notes(result) and ("“Step rule”" in notes(result)) == gradient


def test_a_comparison_gives_all_the_same_few_seeds_and_no_clock(costly):
    result, _ = executed(*costly, "compare-generators", rate=RATE, generators="tensorfuzz,pgd")
    fuzzer, attack = result.summary["generators"]
    assert fuzzer["seeds"] == attack["seeds"] == 8 and "seconds and" not in notes(result)


@pytest.mark.parametrize("paper", ["kuk", "kuk-follow-up", "robot"])
def test_the_papers_keep_their_own_settings(paper, costly, monkeypatch):
    project, inputs = costly[0], replace(costly[1], train_data=costly[1].data)
    choices = ReproduceParams(paper=paper, size="full", subject="mnist-lenet5")
    tasks = schedule_of(choices.plan(), choices, None).tasks
    sized = (*FUZZERS, "kuk", "kuk-gradient", "retrain-groups")
    generators = {t.name: t for t in tasks if t.method in sized}

    def settled():
        return [
            runner.checked(project, method_named(task.method), task.settings, inputs)[0]
            for task in generators.values()
        ]

    on_costly = settled()
    monkeypatch.undo()
    assert on_costly == settled() != []
    assert not any(getattr(params, "normalised", False) for params in on_costly)


def test_normalised_steps_break_seeds_that_raw_ones_skip(demo):
    raw, usual = (
        executed(*demo, "fol-fuzz", most_seeds=12, steps=30, **more)[0].summary
        for more in ({"step_rule": "raw"}, {})
    )
    assert raw["skipped"] >= 6 and usual["skipped"] == 0
    assert usual["seeds_broken"] >= 6 > raw["seeds_broken"]


def test_the_codes_count_adds_cases_to_the_same_search(demo):
    paper, code = (
        executed(*demo, "fol-fuzz", step_rule="raw", steps=9, counted=counted)[0].summary
        for counted in ("paper", "code")
    )
    assert paper["tried"] == code["tried"] and 0 < paper["findings"] < code["findings"]


def test_for_two_classes_the_first_order_step_is_the_papers():
    images = grid_images(6, (3, 6, 9))
    network = small_network(images, classes=2)
    labels = network(images).argmax(1)
    given = network, images, labels, 1 - labels[:, None]
    (_, fol, full), (_, quick_fol, quick) = (
        ascent(*given, weight=1, exact=True),
        first_order_ascent(*given),
    )
    assert torch.allclose(normalised(full), normalised(quick), atol=1e-3)
    assert torch.allclose(fol, quick_fol, rtol=1e-3)


def test_a_lifted_step_keeps_its_direction_where_the_raw_one_underflows():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False)).requires_grad_(False)
    model[1].weight.copy_(torch.tensor([[0.0, 0], [180, 60]]))
    given = model, torch.full((1, 1, 1, 2), 0.5), torch.ones(1).long(), torch.zeros(1, 1).long()
    raw, lifted = (ascent(*given, weight=1, exact=True, lifted=one)[2] for one in (False, True))
    assert not raw.any()
    assert normalised(lifted).flatten().tolist() == pytest.approx([-1.342, -0.447], abs=1e-3)


def test_smooth_vro_is_the_share_of_normal_margins_below_zero():
    margins = torch.randn(20_000, 3, generator=seeded()) + torch.tensor([-0.5, 0, 1])
    sampled = torch.stack([margins, 0 * margins], 2)
    counted = (margins < 0).float().mean(0)
    assert torch.allclose(smooth_vro(sampled, torch.zeros(3).long()), counted, atol=0.01)
