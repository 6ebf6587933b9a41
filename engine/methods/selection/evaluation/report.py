"""What the comparison of rankings shows."""

import numpy as np

from fissure.engine.core.wording import aligned_percent, counted, percent
from fissure.engine.data.imageset import ImageSet
from fissure.engine.methods.selection.apfd import found_curves
from fissure.engine.methods.selection.evaluation.decay import DecayFit, bin_conditions, bin_means
from fissure.engine.methods.selection.evaluation.measures import UNITS, Assessment, OrderingScores
from fissure.engine.methods.selection.orderings import ORDERINGS
from fissure.engine.results.blocks import (
    Block,
    Cell,
    Condition,
    Curves,
    Gist,
    Headline,
    NextStep,
    Note,
    Series,
    Table,
    Where,
    where,
)
from fissure.engine.results.stats import Rate

_VULNERABLE = (Condition("eff", ">", 0),)
_KINDS: dict[str, tuple[str, Where]] = {
    "vulnerable": ("Vulnerable images", _VULNERABLE),
    "broken": ("Vulnerable, of the right ones", (*_VULNERABLE, *where(correct=True))),
    "mistakes": ("Mistakes", where(correct=False)),
}
_MOST_DOTS = 1000


def opening(vulnerable: Rate, trials: int, patch: str, images: Where | None) -> list[Block]:
    """What is known as soon as patches have been tried, before any order is."""
    help = (
        f"The images whose answer changed under at least one of {trials:,} random {patch} patches."
    )
    return [
        Gist(
            f"A small square painted at random changed the model's answer for {vulnerable.hits:,} "
            f"of {counted(vulnerable.total, 'image')}.",
            images,
        ),
        NextStep(
            "Rank your images by an order that comes to the weak ones early.",
            "Then fewer need to be checked or attacked.",
            method="prioritise",
            button="Rank the images…",
        ),
        vulnerable.headline("Vulnerable images", help, images),
    ]


def figures(
    images: ImageSet, assessment: Assessment, titles: dict[str, str], patch: str
) -> list[Block]:
    vulnerable = Rate.of(images["eff"] > 0, images.groups)
    blocks = opening(vulnerable, assessment.trials, patch, _VULNERABLE)
    orders = {title: (f"rank_{by}", images[f"rank_{by}"]) for by, title in titles.items()}
    lead = next(iter(titles))  # not the winner, which would be chosen on the images it is scored on
    if assessment.lists:
        blocks += _headlines(assessment, lead, titles[lead])
    if vulnerable.hits:
        blocks.append(found_curves("Vulnerable images", images["eff"] > 0, _VULNERABLE, orders))
    else:
        text = f"No patch changed an answer: none in {len(images):,} images. Try a larger patch."
        blocks.append(Note(text, "warning"))
    if assessment.fit:
        blocks.append(_decay(images, assessment.fit))
    if assessment.faults.get("mistakes"):
        blocks.append(found_curves("Mistakes", ~images["correct"], where(correct=False), orders))
    if any(assessment.faults.values()):
        blocks.append(_apfd_table(assessment, titles))
    if assessment.lists:
        blocks.append(_effort_table(images, assessment, titles))
    return blocks


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:,.1f}".removesuffix(".0")


def _headlines(assessment: Assessment, by: str, title: str) -> list[Block]:
    own, random = assessment.orderings[by], assessment.orderings["random"]
    area, best = own.apfd["vulnerable"], assessment.best_apfd["vulnerable"]
    saved = own.inc["patches"] or 0.0
    areas, savings = own.apfd_interval["vulnerable"], own.inc_interval["patches"]
    return [
        Headline(
            f"How early {title} finds them (APFD)",
            f"{area:.3f}",
            f"random order 0.5 · best possible {best:.3f}",
            "The area under this order's curve of vulnerable images found."
            + (f" Its 95% interval is {areas[0]:.3f} to {areas[1]:.3f}." if areas else ""),
            _VULNERABLE,
        ),
        Headline(
            f"Patches that {title} saves (Inc)",
            aligned_percent(saved),
            f"{_number(own.f_measure['patches'])} to the first success · "
            f"{_number(random.f_measure['patches'])} in random order",
            "The share of patches that need not be tried before the first one changes an answer."
            + (f" Its 95% interval is {' to '.join(map(percent, savings))}." if savings else ""),
            _VULNERABLE,
        ),
    ]


def _name(by: str, title: str) -> Cell:
    return Cell(f"{title} (reads labels)" if ORDERINGS[by].reads_labels else title)


def _apfd_table(assessment: Assessment, titles: dict[str, str]) -> Table:
    kinds = [kind for kind, count in assessment.faults.items() if count]
    rows = []
    for by, title in titles.items():
        scores = assessment.orderings[by]
        cells = [_name(by, f"{title} (one shuffle)" if by == "random" else title)]
        for kind in kinds:
            text = f"{scores.apfd[kind]:.3f}"
            if interval := scores.apfd_interval[kind]:
                text += f" ({interval[0]:.2f}–{interval[1]:.2f})"
            cells.append(Cell(text, _KINDS[kind][1]))
        rows.append(tuple(cells))
    best = (Cell(f"{assessment.best_apfd[kind]:.3f}", _KINDS[kind][1]) for kind in kinds)
    return Table(
        "How early each order finds them (APFD)",
        "Higher is earlier, and chance gives 0.5. The 95% interval is in brackets. An order that "
        "reads the labels knows the mistakes beforehand.",
        ("Order", *(f"{_KINDS[kind][0]} ({assessment.faults[kind]:,})" for kind in kinds)),
        (*rows, (Cell("Best possible"), *best)),
    )


def _saving(scores: OrderingScores, unit: str) -> str:
    text = f"{100 * (scores.inc[unit] or 0):.1f}%"
    if interval := scores.inc_interval[unit]:
        text += f" ({100 * interval[0]:.0f} to {100 * interval[1]:.0f})"
    return text


def _effort_table(images: ImageSet, assessment: Assessment, titles: dict[str, str]) -> Table:
    rows = []
    for by, title in titles.items():
        scores, ranks = assessment.orderings[by], images[f"rank_{by}"]
        tried: Where = (Condition(f"rank_{by}", "≤", int(ranks[images["eff"] > 0].min())),)
        cells = [_name(by, title)]
        for unit in UNITS:
            texts = _number(scores.f_measure[unit]), _saving(scores, unit)
            if by == "random":
                texts, tried = (texts[0], "–"), _VULNERABLE
            cells += [Cell(text, tried) for text in texts]
        rows.append(tuple(cells))
    lists = f"the mean of {assessment.lists} random lists" if assessment.lists > 1 else "one list"
    return Table(
        "Effort to the first success (F-measure and Inc)",
        f"Fewer tries are better. From {lists} of {assessment.candidates:,} images; random order "
        "is the mean over all orders. These rest on the first success alone, so APFD is steadier.",
        ("Order", "Images tried", "Images saved", "Patches tried", "Patches saved"),
        tuple(rows),
    )


def _decay(images: ImageSet, fit: DecayFit) -> Curves:
    pd, eff = images["pd"], images["eff"]
    drawn = np.argsort(pd)[np.unique(np.linspace(0, len(pd) - 1, _MOST_DOTS).astype(int))]
    grid = np.linspace(pd.min(), 1, 100)
    bins = bin_conditions("pd", pd)
    each = tuple(where(pd=value) for value in pd[drawn].tolist())

    def points(x: np.ndarray, y: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return tuple(x.tolist()), tuple((100 * y).tolist())

    name = "Each image" if len(pd) <= _MOST_DOTS else f"{_MOST_DOTS:,} of the images"
    means = points(bin_means(pd, pd), bin_means(pd, eff))
    found = {"by image": fit.pearson, "by bin": fit.pearson_binned}
    known = ", ".join(f"{value:.2f} {how}" for how, value in found.items() if value is not None)
    caption = "Eff is the share of patches that worked. A falling line means that PD foretells it."
    if known:
        caption += f" The line's correlation with Eff is {known}."
    if fit.spearman:
        caption += f" PD's rank correlation with Eff is {fit.spearman:.2f}."
    return Curves(
        "Vulnerability against PD",
        caption,
        x_label="PD",
        y_label="Eff (%)",
        series=(
            Series(name, *points(pd[drawn], eff[drawn]), "clean", images=each, style="dots"),
            Series("Mean by bin", *means, "adversarial", images=bins, style="dots"),
            Series(f"{fit.a:.3g} exp(-{fit.b:.3g} PD)", *points(grid, fit.at(grid)), "adversarial"),
        ),
        x_range=(0, 1),
    )
