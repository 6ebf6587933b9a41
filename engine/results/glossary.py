"""The terms of the trade in plain words, for wherever one of them is shown."""

import re
from functools import lru_cache

TERMS = {
    "ε": "How much an attacker may change an image. Pixels run from 0 to 1, so 8/255 is 8 of the "
    "255 levels of brightness.",
    "L∞": "A budget that holds for each pixel alone.",
    "L2": "A budget for the whole image: a few pixels may change much, or many a little.",
    "PCS": "Confidence: the top probability less the second. Near 0 is a close call.",
    "VRO": "Instability: how often the answer changes when parts of the model are switched off at "
    "random (dropout). 0 is never, and 1 always.",
    "LCR": "Label change rate: the share of slightly damaged copies of the model (mutants) that "
    "answer differently. Attacked images tend to score higher.",
    "FOL": "First-order loss: how much more wrong a small further change could make the model.",
    "ZOL": "Zero-order loss: how wrong the model is on an image as it stands.",
    "VR": "Variation ratio: how often the answers under dropout differ from their commonest one.",
    "PE": "Predictive entropy: how spread out the probabilities are under dropout.",
    "MI": "Mutual information: how much the answers under dropout disagree.",
    "HL": "High confidence, low instability. Right answers gather here, so a wrong one hides best.",
    "LH": "Low confidence, high instability. Attacks that only just succeed gather here.",
    "HH": "High confidence, high instability.",
    "LL": "Low confidence, low instability.",
    "PD": "Probability difference: how far apart the classes' probabilities are. Near 0 is a "
    "close call.",
    "AUROC": "How well a score tells two kinds of image apart: 1 is perfect, and 0.5 a coin toss.",
    "ROC": "The share of attacks caught against the share of false alarms, at every threshold.",
    "APFD": "How early an order comes to the faults: near 1 is at once, and 0.5 is chance.",
    "NC": "Neuron coverage: the share of neurons that some image switches on.",
    "KMNC": "The share of the sections of each neuron's usual range that some image reaches.",
    "NBC": "How many neurons some image drives below or above their usual range.",
    "SNAC": "The share of neurons that some image drives above their usual range.",
    "TKNC": "The share of neurons that are among the strongest of their layer for some image.",
    "LSA": "Surprise: how unlikely an image is among the usual ones of its class.",
    "DSA": "Surprise: how far an image lies from its own class, compared with the next class.",
    "BE-ST": "Chooses the cases with the lowest and the highest first-order loss.",
    "KM-ST": "Chooses cases evenly over the range of first-order loss.",
    "NAI": "Makes a mutant by turning the output of some neurons upside down.",
    "GF": "Makes a mutant by drawing some weights afresh.",
    "WS": "Makes a mutant by shuffling the weights of some neurons.",
    "NS": "Makes a mutant by swapping some neurons.",
    "FGSM": "A quick, weak attack: one step in the direction that misleads the model most.",
    "BIM": "An attack of many small steps, from the image itself.",
    "PGD": "The standard strong attack: many small steps, from a random start.",
}

_ANY_TERM = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, TERMS))})(?!\w)")


@lru_cache(4096)
def terms_in(text: str) -> tuple[str, ...]:
    """Each once, in the order in which they first stand as words of their own."""
    return tuple(dict.fromkeys(_ANY_TERM.findall(text)))
