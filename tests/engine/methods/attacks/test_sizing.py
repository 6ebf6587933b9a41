"""The short cuts that attacks take on a costly model, against known answers and full ones."""

import tomllib

import pytest
import torch

from fissure import resources
from fissure.engine.app.export.plan import save_as_plan
from fissure.engine.catalogue import method_named
from fissure.engine.jobs.params import build
from fissure.engine.methods.attacks.jsma import most_salient
from fissure.engine.methods.attacks.sizing import SizedParams
from fissure.engine.results.blocks import Gist, NextStep, Note
from fissure.engine.workflows.plans.choices import Choices
from fissure.engine.workflows.plans.format import parse
from fissure.engine.workflows.plans.schedule import schedule_of
from tests.engine.methods.attacks.harness import Case, grid_images, lengths, linear, small_case
from tests.engine.methods.attacks.test_known_answers import exact_distances, linear_case
from tests.support import demo_network


def only(outcome, kind):
    (block,) = (block for block in outcome.blocks if isinstance(block, kind))
    return block


def test_the_solved_weight_ends_just_past_a_known_boundary():
    case = linear_case(2)
    outcome = case.run("cw", search="solved", quantize=False)
    ratio = lengths(outcome.images - case.images, "l2") / exact_distances(case, "l2")
    assert outcome["success"].all() and ratio.min() > 0.999 and ratio.max() < 1.05


def test_the_solved_weight_gives_the_lead_that_is_asked_for():
    case = linear_case(2)
    logits = case.network(case.run("cw", search="solved", confidence=1).images)
    lead = (logits[:, 1] - logits[:, 0]) * (1 - 2 * case.labels)
    assert lead.min() > 1 and lead.max() < 1.5


def test_the_solved_weight_finds_smaller_changes_to_digits_than_deepfool(digits):
    case = Case(demo_network(), torch.tensor(digits[0][:12, None]) / 255)
    solved, deepfool = case.run("cw", search="solved"), case.run("deepfool")
    assert solved["success"].all() and solved["distance"].mean() < deepfool["distance"].mean()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_coarse_scan_comes_within_a_tenth_of_a_fine_one(norm):
    case = linear_case(2)
    coarse, fine = (
        case.run("fgsm", mode="smallest", norm=norm, scan=scan)["distance"]
        for scan in ("coarse", "fine")
    )
    assert (coarse <= 1.1 * fine).all() and (coarse > 0).all()


def test_of_two_salient_neighbours_one_is_changed_and_then_a_distant_value():
    gain = torch.zeros(1, 1, 32, 32)
    gain[0, 0, 5, 5], gain[0, 0, 5, 6], gain[0, 0, 25, 25] = 3, 2, 1
    chosen = most_salient(gain, -gain, torch.ones_like(gain), 2)
    assert chosen[0, 0].nonzero().tolist() == [[5, 5], [25, 25]]


def test_growing_steps_change_at_most_half_as_many_values_again():
    case = Case(linear((3, 16, 16), 2), grid_images(8, (3, 16, 16)))
    pairs, grown = (case.run("jsma", theta=0.1, gamma=0.5, growth=share) for share in (0, 0.5))
    assert grown["success"].all() and pairs["values_changed"].max() > 20
    assert grown["values_changed"].sum() <= 1.5 * pairs["values_changed"].sum()


@pytest.mark.parametrize("name", ["cw", "fmn", "fab", "square", "patch", "jsma"])
def test_an_attack_that_was_cut_short_says_so_and_offers_the_rest(name, like_resnet18):
    case = small_case()
    outcome = case.run(name, epsilon=0.004)
    withheld, step = outcome.summary["withheld_effort"], only(outcome, NextStep)
    assert withheld and outcome["robust"].any()
    warnings = [b.text for b in outcome.blocks if isinstance(b, Note) and b.tone == "warning"]
    assert any("cut short" in text for text in warnings)
    again = case.project.run_info(case.start(step.method, **step.settings))
    assert again.method == name and withheld.items() <= again.params.items()
    assert again.params["epsilon"] == 0.004


def test_a_saved_plan_leaves_withheld_effort_on_auto(like_resnet18, tmp_path):
    case, plan = small_case(), tmp_path / "plan.toml"
    runs = [case.start("fmn"), case.start("fmn", steps=7)]
    save_as_plan(case.project, runs, plan)
    steps = tomllib.loads(plan.read_text())["steps"].values()
    assert [step["settings"].get("steps") for step in steps] == [None, 7]


def test_no_attack_of_a_paper_is_cut_short_on_a_costly_model(like_resnet18):
    model, papers = small_case().model, (resources.FOLDER / "papers").glob("*.toml")
    plans = [schedule_of(parse(paper), Choices(), model.info) for paper in papers]
    tasks = [task for plan in plans for task in plan.tasks]
    assert {"fgsm", "bim"} <= {task.method for task in tasks}
    for task in tasks:
        if issubclass(kind := method_named(task.method).params, SizedParams):
            params = build(kind, task.settings)
            assert params.sized(model).settled(model.info) == params.settled(model.info), task.name


def test_a_setting_of_the_papers_search_keeps_that_search(like_resnet18):
    case = small_case()
    params = case.project.run_info(case.start("cw", rounds=9)).params
    assert (params["search"], params["steps"]) == ("rounds", 1000)


@pytest.mark.parametrize(("levels", "unseen"), [(4, True), (8, False), (80, False)])
def test_the_gist_calls_only_a_small_change_too_small_to_see(levels, unseen):
    outcome = small_case().run("fgsm", epsilon=levels / 255)
    text = only(outcome, Gist).text
    assert f"turned {int(outcome['success'].sum())} of the 12 images" in text
    assert ("too small to see" in text) == unseen and not outcome.summary["withheld_effort"]
