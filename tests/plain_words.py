"""Tells whether a sentence is fit for someone who is no researcher."""

import re

from fissure.engine.results.glossary import terms_in

_OF_THE_TRADE = re.compile(
    r"\b(adversarial|perturb|logit|gradient|neuron|epoch|mutant|dropout|softmax|entropy)\w*", re.I
)


def research_terms(text):
    return [*terms_in(text), *_OF_THE_TRADE.findall(text)]
