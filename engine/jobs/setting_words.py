"""Settings as people read them, in the window and in reports."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fissure.engine.jobs.params import Field
from fissure.engine.jobs.run_info import RunInfo

WORDS = {"true": "yes", "false": "no", "linf": "L∞ (each pixel)", "l2": "L2 (whole image)"}
_INITIALS = "pd pcs vro zol fol lsa dsa nc kmnc nbc snac tknc cam ctm pgd trades jpeg"
WORDS |= {word: word.upper() for word in _INITIALS.split()} | {"deepgini": "DeepGini"}
WORDS |= {"coverage": "coverage"}  # as a choice it is a score, and not the method of that name
_MOST_DIFFERENCES = 2


def is_share(field: Field) -> bool:
    return field.kind == "float" and (field.about.low, field.about.high) == (0, 1)


def value_words(field: Field, value: object) -> str:
    if isinstance(value, list | tuple):
        words = {**WORDS, **(field.about.captions or {})}
        return "; ".join(words.get(choice, choice) for choice in map(str, value))
    if is_share(field) and field.key.endswith("accuracy") and isinstance(value, int | float):
        return f"{100 * value:.6g}%"
    text = field.show(value)
    return WORDS.get(text, text) if field.kind in ("bool", "choice") else text


def settings_in_words(fields: Sequence[Field], run: RunInfo) -> list[tuple[str, str]]:
    """The label and the value of each setting that has one."""
    return [
        (field.about.label, value_words(field, value))
        for field in fields
        if (value := run.params.get(field.key)) is not None
    ]


def unusual_settings(fields: Sequence[Field], run: RunInfo) -> list[str]:
    """Those that the run was given and that are not the defaults, each with its label."""
    given = run.asked or run.params
    return [
        f"{field.about.label}: {value_words(field, value)}"
        for field in fields
        if (value := given.get(field.key)) is not None
        if field.show(value) != field.show(field.default)
    ]


def _briefly(field: Field, value: object) -> str:
    if field.kind == "choice" and value is not None:
        return value_words(field, value)
    if field.kind == "several" and value is not None:
        return field.show(value).replace(",", " + ")
    label = "ε" if field.key == "epsilon" else field.about.label.lower()
    return f"{label} {value_words(field, value)}"


def differences(runs: Sequence[RunInfo], fields: Mapping[str, Sequence[Field]]) -> dict[str, str]:
    """For each run, the few settings that tell it from the other runs of its method."""
    families = defaultdict(list)
    for run in runs:
        families[run.method, run.parent].append(run)
    found = {}
    for (method, _), family in families.items():
        words = [
            # A run from before a setting existed worked as its default does.
            [_briefly(one, run.params.get(one.key, one.default)) for one in fields.get(method, ())]
            + [f"{run.inputs.limit or 'all'} images", f"seed {run.seed}"]
            for run in family
        ]
        telling: list[int] = []
        kinds = 1
        for place in range(len(words[0])):
            more = len({tuple(own[at] for at in (*telling, place)) for own in words})
            if more > kinds and len(telling) < _MOST_DIFFERENCES:
                telling, kinds = [*telling, place], more
        for run, own in zip(family, words, strict=True):
            found[run.id] = ", ".join(own[at] for at in telling)
    return found
