"""Tells whether a result is fit for someone who is no researcher."""

import re

from fissure.engine.catalogue import method_named
from fissure.engine.jobs.params import build
from fissure.engine.results.blocks import Gist, Headline, NextStep, Table, Verdict
from fissure.engine.results.glossary import terms_in

_OF_THE_TRADE = re.compile(
    r"\b(adversarial|perturb|logit|gradient|neuron|epoch|mutant|dropout|softmax|entropy)\w*", re.I
)
_PERCENTAGE = re.compile(r"[<>]?\d+(\.\d+|)%")


def research_terms(text):
    return [*terms_in(text), *_OF_THE_TRADE.findall(text)]


def opening_faults(result):
    """It must open with a verdict, or with a plain sentence and a step that can be taken."""
    first, second = result.blocks[:2]
    steps = [block for block in result.blocks if isinstance(block, NextStep)]
    for step in (step for step in steps if step.method):
        method = method_named(step.method)
        build(method.params, {k: v for k, v in step.settings.items() if k != "limit"})
        if not (method.step and step.button):
            yield f"no form or no button: {step.text}"
    if isinstance(first, Verdict):  # beside which the window offers the report
        yield from research_terms(first.sentence)
    elif not isinstance(first, Gist):
        yield f"it opens with {first}"
    else:
        yield from research_terms(first.text)
        if not (isinstance(second, NextStep) and second.can_be_taken):
            yield f"no step follows: {first.text}"


def unlike_decimals(result):
    """The headlines, and each table's columns, whose leading percentages differ in decimals."""
    groups = [[block.value for block in result.blocks if isinstance(block, Headline)]]
    for table in (block for block in result.blocks if isinstance(block, Table)):
        groups += ([cell.text for cell in column] for column in zip(*table.rows, strict=False))
    for texts in groups:
        figures = [found for text in texts if (found := _PERCENTAGE.match(text))]
        if len({len(found[1]) for found in figures}) > 1:
            yield [found[0] for found in figures]
