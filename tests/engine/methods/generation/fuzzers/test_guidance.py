"""Each fuzzer's own rules, and that its guidance changes what it does."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from fissure.engine.core.errors import UserError
from fissure.engine.jobs.context import Job
from fissure.engine.methods.coverage.neurons import Neurons
from fissure.engine.methods.generation.fuzzers import adapt, transformations
from fissure.engine.methods.generation.fuzzers.deephunter import MutationCorpus
from fissure.engine.methods.generation.fuzzers.deepxplore import DeepXplore
from fissure.engine.methods.generation.fuzzers.differential import DifferentialParams
from fissure.engine.methods.generation.fuzzers.dlfuzz import Dlfuzz, DlfuzzParams
from fissure.engine.methods.generation.fuzzers.findings import FuzzJudge
from fissure.engine.methods.generation.fuzzers.fol_fuzz import ascent, has_second_derivative
from fissure.engine.methods.generation.fuzzers.tensorfuzz import novel
from fissure.engine.methods.generation.fuzzers.transformations import ImageMutant, is_valid, mutate
from tests.engine.methods.attacks.harness import Case, grid_images, linear, seeded
from tests.engine.methods.generation.fuzzers.support import FuzzerBench
from tests.support import CPU


@pytest.mark.parametrize(
    ("weight", "exact", "expected", "tolerance"),
    [
        (1, True, (2.634651, -3.951976), 1e-5),
        (1, False, (2.634651, -3.951976), 5e-3),
        (0, True, (0.940015, -1.410022), 1e-5),
    ],
)
def test_fol_fuzz_has_the_second_order_term(weight, exact, expected, tolerance):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False)).requires_grad_(False)
    model[1].weight.copy_(torch.tensor([[1.0, -2], [-1, 1]]))
    images, labels = torch.full((3, 1, 1, 2), 0.5), torch.ones(3).long()
    _, fol, direction = ascent(
        model, images, labels, 0 * labels[:, None], weight=weight, exact=exact
    )
    assert fol.tolist() == pytest.approx([1.361242] * 3, abs=1e-5)
    assert direction[2].flatten().tolist() == pytest.approx(expected, abs=tolerance)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(_, images):
        return images.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(_, gradient):
        return gradient.clone()


class OnceLayer(nn.Module):
    def forward(self, images):
        return Once.apply(images)


def test_fol_fuzz_falls_back_on_a_finite_difference():
    images, network = grid_images(12, (3, 6, 6)), linear((3, 6, 6), 5)
    assert has_second_derivative(network, images[:1], torch.tensor([0]))
    cases = Case(network, images), Case(nn.Sequential(OnceLayer(), network), images)
    exact, rough = (
        FuzzerBench(c.project, c.inputs).run("fol-fuzz", steps=3, step_size=1e-3) for c in cases
    )
    assert exact.summary["second_order"] == "exact"
    assert rough.summary["second_order"] == "finite difference"
    assert rough.summary["mean_fol"] == pytest.approx(exact.summary["mean_fol"], rel=0.02)


def test_fol_guidance_reaches_steeper_images(lenet):
    rig = lenet.using(limit=80)
    guided, blind = (
        rig.run("fol-fuzz", steps=6, fol_weight=weight, step_rule="raw").summary
        for weight in (1, 0)
    )
    assert guided["mean_fol"] > 1.2 * blind["mean_fol"]
    assert 0 < guided["skipped"] == blind["skipped"] < guided["seeds"]


@pytest.mark.parametrize(
    ("name", "form"),
    [("deepxplore", {}), ("dlfuzz", {}), ("dlfuzz", {"form": "original"}), ("adapt", {})],
)
def test_pushing_neurons_raises_coverage(lenet, name, form):
    rig = lenet.using(limit=3)
    guided, blind = (rig.run(name, steps=30, neuron_weight=w, **form).summary for w in (0.5, 0))
    assert guided["coverage"] > blind["coverage"] >= blind["seeds_coverage"]


def begun(rig, kind, params):
    job = Job(rig.project, rig.project.run_info(rig.start("dlfuzz")), CPU)
    fuzzer = kind(job, params)
    fuzzer.begin(FuzzJudge(job.model, *job.tensors(job.seeds.head(3)), params), seeded())
    return fuzzer


def test_deepxplore_picks_uncovered_neurons_at_random(lenet):
    fuzzer = begun(lenet, DeepXplore, DifferentialParams())
    chosen = fuzzer.choose(seeded())
    assert chosen.shape == (3, 10) and not fuzzer.counts.gather(1, chosen).any()
    assert not torch.equal(chosen, fuzzer.choose(seeded(1)))


def test_dlfuzz_takes_its_three_rules_in_turn(lenet):
    fuzzer = begun(lenet, Dlfuzz, DlfuzzParams())
    count, weights = fuzzer.neurons.count, fuzzer.neurons.mean_weight
    fuzzer.counts[:], fuzzer.rounds[:] = torch.arange(count), torch.tensor([3, 1, 2])
    often, rarely, heavy = fuzzer.choose(seeded())
    assert set(often.tolist()) == set(range(count - 10, count))
    assert set(rarely.tolist()) == set(range(10))
    assert (weights[heavy] >= weights.quantile(0.89)).all()


def test_adapt_scores_neurons_by_their_features(lenet):
    fixed = adapt.fixed_features(Neurons(lenet.project.load_model(lenet.inputs.model), "all"))
    assert fixed.shape[1] == 17 and (fixed.sum(1) == 3).all()
    counts = torch.tensor([[0, 5, 9, 0, 1]])
    by_findings = torch.tensor([[False, True, False, False, False]])
    strategy = torch.arange(29.0)[None]
    scores = adapt.scores(strategy, torch.eye(17)[:5], counts, by_findings)
    assert scores.tolist() == [[0 + 18, 1 + 17 + 22, 2 + 19, 3 + 18, 4 + 25]]


def test_adapt_breeds_from_the_strategies_that_covered_most():
    covered = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]]).bool()
    assert adapt.parents(covered, 3).tolist() == [0, 2, 1]
    breeder, random = adapt.Breeder(100, 50, CPU), seeded()
    for _ in range(4):  # the higher its first component, the more a strategy covers
        strategies = breeder.take(100, random)
        breeder.record(strategies, torch.linspace(-5, 5, 50) < strategies[:, :1])
    assert strategies[:, 0].mean() > 3 and strategies.abs().max() <= 5


def test_adapt_changes_course_once_it_has_learnt(small):
    learning, never = (small.run("adapt", steps=30, population=size) for size in (20, 1000))
    assert not torch.equal(learning.images, never.images)


def test_tensorfuzz_measures_novelty_by_squared_distance_from_a_growing_corpus():
    logits = torch.tensor([[1.9], [2.1], [2.2], [4.2], [-3]])
    assert novel(logits, torch.zeros(1, 1), least=4) == [1, 3, 4]


def test_tensorfuzz_gets_further_with_a_corpus(lenet):
    rig, settings = lenet.using(limit=6), {"steps": 300, "mutants": 10, "epsilon": 0.5}
    guided, blind = (rig.run("tensorfuzz", novelty=n, **settings).summary for n in (1, 1e9))
    assert blind["corpus"] == blind["seeds"] < guided["corpus"]
    assert guided["seeds_broken"] > blind["seeds_broken"]


def test_deephunter_goes_on_only_from_mutants_that_cover_something(lenet):
    rig = lenet.using(limit=6)
    guided = rig.run("deephunter", steps=100)
    blind = rig.run("deephunter", steps=100, criterion="nc", threshold=1)
    assert guided.summary["coverage"] > 10 * guided.summary["seeds_coverage"]
    assert blind.summary["coverage"] == 0
    assert any("steered nothing" in getattr(block, "text", "") for block in blind.result.blocks)
    # Both begin alike, with the seeds' own mutants, and then part.
    early = [run.images[run.columns["found_after"] <= 6 * 20] for run in (guided, blind)]
    assert len(early[0]) and torch.equal(*early) and not torch.equal(guided.images, blind.images)


@pytest.mark.parametrize("criterion", ["nbc", "snac", "tknc"])
def test_deephunter_takes_every_criterion(small, criterion):
    summary = small.run("deephunter", steps=40, criterion=criterion).summary
    assert summary["seeds_coverage"] < summary["coverage"] <= 1


def test_deephunter_passes_over_entries_that_were_fuzzed_often():
    entries, random = MutationCorpus(torch.zeros(1, 1, 2, 2)), np.random.default_rng(0)
    entries.add(0, entries.at(0, 0))
    entries.fuzzed[0, 0] = 5
    seed_taken = np.mean([entries.next(0, random) == 0 for _ in range(1000)])
    assert seed_taken == pytest.approx(0.2 / (1 - 0.8 * 0.2), abs=0.04)


def test_deephunters_rule_is_few_values_or_small_changes():
    def changed(values, levels):
        image = np.full(200, 100 / 255, np.float32)
        image[:values] = (100 - levels) / 255  # downwards, where bytes would wrap round
        return is_valid(image, np.full(200, 100 / 255, np.float32))

    assert changed(3, 100) and changed(200, 50) and not changed(4, 51)


def test_a_chain_of_mutants_has_one_large_transformation(digits):
    random, seen = np.random.default_rng(0), set()
    for pixels in digits[0][:40]:
        seed = pixels[None].astype(np.float32) / 255
        parent = ImageMutant(seed, seed)
        for _ in range(8):
            child = mutate(parent, random, quantize=True)
            change = np.abs(np.rint(child.image * 255) - np.rint(child.reference * 255))
            assert (change > 0).mean() < 0.02 or change.max() < 51
            if parent.transformation or not child.transformation:
                assert child.reference is parent.reference
            parent = child
        seen.add(transformations.NAMES[parent.transformation])
    assert seen == set(transformations.NAMES[1:])


def with_second_model(rig, **changes):
    """The same network with noise on its weights."""
    twin, random = rig.project.load_model(rig.inputs.model).placed(CPU), seeded()
    for weight in twin.parameters():
        weight.data += 0.5 * weight.std() * torch.randn(weight.shape, generator=random)
    twin.info = replace(twin.info, name="twin", sha256=None, **changes)
    return rig.using(others=(rig.project.add_model(twin, lambda _: {}),)), twin


@pytest.mark.parametrize("constraint", ["occlusion", "light", "blackout"])
def test_differential_deepxplore_finds_disagreements_of_the_chosen_kind(lenet, constraint):
    rig, twin = with_second_model(lenet)
    outcome = rig.run("deepxplore", steps=40, constraint=constraint, relative_distance=2)
    own = rig.project.load_model(rig.inputs.model).logits(outcome.images).argmax(1)
    assert (own != twin.logits(outcome.images).argmax(1)).all()
    assert (outcome.columns["success"] == (own.numpy() != outcome.columns["label"])).all()
    assert outcome.summary["seeds_broken"] == len(own)
    for change in (outcome.images - rig.originals(outcome))[:, 0]:
        if constraint == "occlusion":
            places = change.nonzero()
            assert (places.amax(0) - places.amin(0)).max() < 10
        else:
            assert change.max() <= 0 or (constraint == "light" and change.min() >= 0)


def test_differential_deepxplore_resumes_on_the_jobs_device_and_is_guided(small):
    rig, settings = with_second_model(small)[0], {"steps": 9, "steps_per_entry": 3}
    expected = rig.run("deepxplore", **settings)
    with torch.device("meta"):
        run = rig.start("deepxplore", **settings)
        rig.advance(run, 9)
        assert not rig.project.run_info(run).complete and rig.finish(run).same_as(expected)
    pushed = rig.run("deepxplore", neuron_weight=100, **settings)
    assert not torch.equal(pushed.images, expected.images)


def test_models_with_other_classes_are_refused(lenet):
    rig, _ = with_second_model(lenet, label_map={str(n): 9 - n for n in range(10)})
    with pytest.raises(UserError, match="same order"):
        rig.run("deepxplore")
