"""Rates, areas, and numbers as people type them."""

import numpy as np
import pytest
from scipy.stats import binomtest, norm

from fissure.engine.catalogue import registered
from fissure.engine.core.errors import UserError
from fissure.engine.core.wording import aligned_percent, percent
from fissure.engine.jobs.params import build
from fissure.engine.methods.attacks.pgd import PgdParams
from fissure.engine.results.paired_difference import PairedChange
from fissure.engine.results.stats import Rate, auroc, auroc_interval


@pytest.mark.parametrize(("hits", "total"), [(0, 1), (0, 500), (3, 7), (412, 500), (500, 500)])
def test_intervals_are_exact(hits, total):
    expected = binomtest(hits, total).proportion_ci(0.95, "exact")
    assert Rate.of(np.arange(total) < hits).bounds() == pytest.approx(tuple(expected), abs=1e-8)


def test_copies_of_an_image_do_not_narrow_the_interval():
    outcomes, source = np.arange(20) < 5, np.arange(20)
    copied = Rate.of(outcomes.repeat(10), source.repeat(10))
    assert copied.bounds() == pytest.approx(Rate.of(outcomes, source).bounds())


def test_copies_do_not_narrow_the_interval_of_a_change():
    before, after, groups = np.arange(20) < 5, np.arange(20) % 2 == 0, np.arange(20)
    copied = PairedChange.of(before.repeat(10), after.repeat(10), groups.repeat(10))
    assert copied.bounds() == pytest.approx(PairedChange.of(before, after).bounds())


def test_one_image_that_outweighs_the_rest_gives_no_narrow_interval():
    groups = np.r_[np.zeros(900, int), 1:101]
    right, nothing = groups == 0, np.zeros(1000, bool)
    of_distinct_images = 1 / 101
    assert Rate.of(right, groups).value == 0.9
    assert Rate.of(right, groups).bounds()[0] < 2 * of_distinct_images
    assert PairedChange.of(nothing, right, groups).bounds()[0] < of_distinct_images
    scores = np.where(right, 9.0, np.linspace(-3, 1, 1000))
    assert auroc_interval(scores, np.linspace(0, 2, 100), groups, 200 + np.arange(100))[0] < 0.5


def test_unnamed_cases_are_taken_to_be_the_most_alike():
    assert Rate.among(3, 33, np.arange(12).repeat(3)).independent == 11
    assert Rate.among(3, 50, np.r_[1:101, np.zeros(50, int)]).independent == 1
    assert Rate.among(3, 7, np.arange(10)) == Rate(3, 7, 7)


def test_auroc_of_the_worked_example():
    assert auroc(np.array([0.5, 0.1, 0]), np.array([0, 0, 0.1, 0.2])) == 0.625


def test_nearly_all_is_not_shown_as_all():
    assert [percent(v) for v in (0, 1e-6, 0.9173, 0.5, 0.999999, 1)] == [
        *("0%", "<0.01%", "91.73%", "50%", ">99.99%", "100%")
    ]
    assert (percent(172 / 180), percent(0.8996), percent(0.9725)) == ("95.6%", "89.96%", "97.25%")
    assert [aligned_percent(v) for v in (0, 1e-4, 0.9173, 0.5, 0.9996, 1)] == [
        *("0.0%", "<0.1%", "91.7%", "50.0%", ">99.9%", "100.0%")
    ]


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("8/255", 8 / 255),
        (" 8 / 255 ", 8 / 255),
        ("0,03", 0.03),
        ("3%", 0.03),
        ("3e-2", 0.03),
        ("auto", None),
        (np.float64(0.3), 0.3),
    ],
)
def test_numbers_as_people_type_them(typed, value):
    assert build(PgdParams, {"epsilon": typed}).epsilon == value


@pytest.mark.parametrize(
    ("key", "typed", "remedy"),
    [
        ("epsilon", "nan", "a number"),
        ("epsilon", "1/0", "a number"),
        ("epsilon", "-0.1", "0 or more"),
        ("epsilon", "8", "8/255"),
        ("steps", "1,000", "whole number"),
        ("steps", "2.5", "whole number"),
        ("steps", True, "whole number"),
        ("norm", "l1", "linf, l2"),
        ("quantize", "maybe", "true, false"),
        ("epsilom", "0.1", "Did you mean epsilon"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_remedy(key, typed, remedy):
    with pytest.raises(UserError, match=remedy):
        build(PgdParams, {key: typed})


@pytest.mark.parametrize("method", registered(), ids=lambda method: method.name)
def test_every_default_reads_back_as_it_is_shown(method):
    shown = {field.key: field.show(field.default) for field in method.fields}
    assert build(method.params, shown) == method.params()


@pytest.mark.parametrize("positives", [1, 3])
def test_the_auroc_interval_of_a_handful_of_cases_covers_the_truth(positives):
    random, truth, covered = np.random.default_rng(0), norm.cdf(1 / np.sqrt(2)), 0
    sources = np.arange(positives), positives + np.arange(100)
    for _ in range(60):
        scores = random.normal(1, size=positives), random.normal(size=100)
        low, high = auroc_interval(*scores, *sources)
        covered += low <= truth <= high
    assert covered >= 54
