"""Finds the network that a set of weights belongs to, by structure and by trying it on images.

Shapes do not prove an architecture. So a match is only one guess, which must hold its own against
a reconstruction, and whatever wins is labelled as assumed unless the user named it.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor, nn

from fissure.engine.core.errors import UserError
from fissure.engine.data.dataset import DatasetSubset
from fissure.engine.data.shapes import Size, shape_text
from fissure.engine.importers import hints
from fissure.engine.importers.architecture import clues, libraries
from fissure.engine.importers.architecture.chain import ChainStage, chain
from fissure.engine.importers.architecture.guess import ArchitectureGuess
from fissure.engine.importers.architecture.papers import paper_guesses
from fissure.engine.importers.architecture.residual import residual_guesses
from fissure.engine.importers.architecture.scoring import (
    Hypothesis,
    HypothesisScore,
    Scorer,
    winner,
)
from fissure.engine.importers.architecture.search import SequentialSearch
from fissure.engine.importers.architecture.sequential import SequentialBuilder
from fissure.engine.importers.architecture.stored import (
    LayerWeights,
    in_torch_layout,
    layers_of,
    of_kind,
    require_finite,
    without_normaliser,
    without_second_copy,
)
from fissure.engine.importers.candidate import Candidate
from fissure.engine.jobs.params import suggestion
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.info import ModelOptions, Preprocessing

RECONSTRUCTED = "reconstructed sequential network"

_FEWEST_LIBRARY_LAYERS = 8  # AlexNet
_FEWEST_LIBRARY_WEIGHTS = 300_000
_MOST_PLAIN_LAYERS = 10  # a longer chain that matches is no coincidence
_RACE_PIXELS = 2**18
_MATCH_ADVANTAGE = 3.0  # in loss over the whole sample


@dataclass(frozen=True)
class _Finding:
    guess: ArchitectureGuess
    sentence: str
    score: HypothesisScore | None = None
    warnings: tuple[str, ...] = ()


def candidates_for_weights(
    name: str,
    tensors: Mapping[str, Tensor],
    sample: DatasetSubset,
    options: ModelOptions,
    *,
    keras: bool = False,
    layer_kinds: Sequence[str] = (),
    parts: Sequence[clues.ListedLayer] = (),
    class_names: Sequence[str] = (),
) -> Iterator[Candidate | None]:
    """Yields the likeliest networks for a PyTorch-style state dict. None is a place to stop.

    With `keras`, padding, flattening and BatchNorm are as Keras has them. `layer_kinds` lists the
    layers in order, and `parts` lists them by name: both include those without weights.
    """
    layers, built_in = without_normaliser(_checked_layers(name, tensors))
    layers = without_second_copy(layers)
    tried_with = options
    if built_in and not (options.mean or options.std):
        tried_with = structs.replace(options, mean=built_in.mean, std=built_in.std)
    stages = [] if options.arch else chain(layers)
    guesses = yield from _known(name, layers, sample, options.arch, keras)
    if options.size and guesses:
        guesses = _at_size(guesses, options.size) or guesses
    if any(stage.shortcut for stage in stages) and any(map(_is_published, guesses)):
        stages = []  # shortcuts that match too are no coincidence
    findings = []
    if guesses:
        findings.append((yield from _best(guesses, sample, tried_with, scored=bool(stages))))
    if stages:
        scorer = Scorer(sample, tried_with, stages[-1].layer.width)
        match = findings[0].score if findings else None
        proven = match and len(stages) > _MOST_PLAIN_LAYERS and scorer.convinces(match)
        if not (proven or (match and match.fooled)):
            found = (
                clues.from_kinds(stages, layer_kinds)
                if layer_kinds
                else clues.from_parts(stages, parts)
            )
            search = SequentialSearch(SequentialBuilder(stages, found, keras), scorer)
            findings = yield from _against_reconstruction(findings, search, scorer, layers)
    if not findings:
        raise UserError(
            f"{name} holds weights only, and they do not fit "
            f"{options.arch or 'any known architecture or plain sequence of layers'}.",
            "Supply the model's own code (--arch file.py:Class), or export the model as ONNX.",
        )
    for finding in findings:
        yield None
        candidate = _candidate(finding, layers, built_in, class_names, named=bool(options.arch))
        yield candidate if keras else replace(candidate, likely=hints.of_pytorch(candidate))


def _checked_layers(name: str, tensors: Mapping[str, Tensor]) -> list[LayerWeights]:
    layers = layers_of({k: t.float() if t.is_floating_point() else t for k, t in tensors.items()})
    layers = in_torch_layout(layers)
    if not of_kind(layers, "conv", "dense"):
        raise UserError(
            f"{name} holds no weights of convolutions or dense layers.",
            "Choose the weights of an image classifier, or supply its code (--arch file.py:Class).",
        )
    for layer in layers:
        if not layer.is_sound:
            raise UserError(
                f"The tensors of the layer {layer.name[:80]!r} in {name} do not fit each other, or "
                "are not floating-point numbers.",
                "Choose the weights as PyTorch saved them, or export the model as ONNX.",
            )
    require_finite(name, layers)
    return layers


def _known(
    name: str, layers: list[LayerWeights], sample: DatasetSubset, wanted: str | None, keras: bool
) -> Generator[None, None, list[ArchitectureGuess]]:
    data = sample.dataset.info.shape
    yield None
    if wanted in ARCHITECTURES:
        return [guess for guess in paper_guesses(layers, data, [wanted], keras) if guess.runs()]
    guesses: list[ArchitectureGuess] = []
    if wanted:
        full_name = libraries.full_name(wanted)
        if full_name is None:
            bare = [known.partition("/")[2] for known in libraries.library_names()]
            close = suggestion(wanted, [*ARCHITECTURES, *bare])
            listed = f"Choose from {', '.join(ARCHITECTURES)}, or name one of torchvision or timm."
            raise UserError(
                f"There is no architecture called {wanted!r}.",
                close if close.endswith("?") else listed,
            )
        wanted = full_name
    else:
        guesses += paper_guesses(layers, data, ARCHITECTURES, keras)
    main = of_kind(layers, "conv", "dense")
    weights = sum(layer.weight.numel() for layer in main)
    large = len(main) >= _FEWEST_LIBRARY_LAYERS and weights >= _FEWEST_LIBRARY_WEIGHTS
    if wanted or (large and not guesses and not keras):
        for guess in libraries.library_guesses(name, layers, data, wanted):
            yield None
            guesses += [guess] if guess else []
    if not wanted and not any(guess.preprocessing for guess in guesses):
        guesses += residual_guesses(layers, data, keras)
    running = []
    for guess in guesses:
        yield None
        running += [guess] if guess.runs() else []
    return running


def _is_published(guess: ArchitectureGuess) -> bool:
    """Whether it is a paper's network or a library's, and not just some ResNet."""
    return guess.name in ARCHITECTURES or "/" in guess.name


def _at_size(guesses: list[ArchitectureGuess], size: Size) -> list[ArchitectureGuess]:
    distinct = {guess.module: guess for guess in guesses}.values()
    resized = (replace(guess, shape=(guess.shape[0], *size)) for guess in distinct)
    return [guess for guess in resized if guess.runs()]


def _best(
    guesses: list[ArchitectureGuess], sample: DatasetSubset, options: ModelOptions, *, scored: bool
) -> Generator[None, None, _Finding]:
    """Each input's preprocessing is chosen with its first guess, and then the guesses race."""
    if len(guesses) == 1 and not scored:
        return _matched(guesses[0])
    with torch.no_grad():
        outputs = guesses[0].module(torch.zeros(1, *guesses[0].shape, device="cpu")).numel()
    scorer = Scorer(sample, options, outputs)
    rows = scorer.first(max(_RACE_PIXELS // max(g.shape[1] * g.shape[2] for g in guesses), 16))
    start = max(len(rows) // 16, 6)
    kinds: dict[int, list[Preprocessing]] = {}
    hypotheses = {}
    for guess in guesses:
        channels = guess.shape[0]
        if guess.preprocessing is None and channels not in kinds:
            usual = scorer.preprocessings(guess.shape, guess.fit)
            usual = usual[:3] + [kind for kind in usual[3:] if kind.scale > 1][:1]
            scores = yield from scorer.scores([_hypothesis(guess, p) for p in usual], rows[:start])
            scores.sort(key=lambda score: score.total)
            trusted = 1 if scorer.convinces(scores[0]) else 2
            kinds[channels] = [score.hypothesis.preprocessing for score in scores[:trusted]]
        for preprocessing in [guess.preprocessing] if guess.preprocessing else kinds[channels]:
            hypotheses[_hypothesis(guess, preprocessing)] = guess
    best = winner((yield from scorer.race(list(hypotheses), rows, start)))
    plainest = min(guesses, key=lambda guess: guess.prior)
    if hypotheses[best.hypothesis] is not plainest and not plainest.preprocessing:
        commonest = scorer.preprocessings(plainest.shape, plainest.fit)[:2]
        best = yield from scorer.unless_attacked(
            best, [_hypothesis(plainest, p) for p in commonest]
        )
    found = best.hypothesis.layers[0], best.hypothesis.shape
    return _matched(next(guess for guess in guesses if (guess.module, guess.shape) == found), best)


def _hypothesis(guess: ArchitectureGuess, preprocessing: Preprocessing) -> Hypothesis:
    return Hypothesis((guess.module,), guess.shape, guess.fit, preprocessing, guess.prior)


def _matched(guess: ArchitectureGuess, score: HypothesisScore | None = None) -> _Finding:
    sentence = (
        f"The file holds weights only. They fit {guess.title}, so that architecture is assumed, "
        f"with {shape_text(guess.shape)} input."
    )
    return _Finding(guess, sentence, score)


def _against_reconstruction(
    matches: list[_Finding], search: SequentialSearch, scorer: Scorer, layers: list[LayerWeights]
) -> Generator[None, None, list[_Finding]]:
    best = yield from search.run()
    if best is None:
        return matches
    if matches and (yield from _holds_its_own(matches[0], best, search, scorer)):
        return matches
    plan = search.plans[best.hypothesis]
    module = nn.Sequential(*best.hypothesis.layers)
    basis = "fits the calibration images best" if scorer.labelled else "is the most usual that fits"
    sentence = (
        f"The file holds weights only, so the network was reconstructed. This one {basis}, and is "
        f"assumed: {shape_text(plan.shape)} input, {search.builder.in_words(plan)}."
    )
    if unused := _unused(search.builder.stages, layers):
        sentence += f" The file's other layers fit nowhere, and were left out: {unused}."
    guess = ArchitectureGuess(RECONSTRUCTED, "a sequential network", module, plan.shape)
    rival = None if best.fooled else (yield from search.rival(best))
    return [_Finding(guess, sentence, warnings=(_in_doubt(best, rival),) if rival else ())]


def _holds_its_own(
    match: _Finding, best: HypothesisScore, search: SequentialSearch, scorer: Scorer
) -> Generator[None, None, bool]:
    """Whether a known architecture is to be preferred to the `best` reconstruction."""
    if match.score is None:
        return False
    plan = search.plans[best.hypothesis]
    kinds = {plan.preprocessing, match.score.hypothesis.preprocessing}
    same_input = match.guess.shape[0] == plan.shape[0]
    rivals = [_hypothesis(match.guess, kind) for kind in kinds if same_input]
    scores = yield from scorer.scores(
        rivals or [match.score.hypothesis], scorer.first(len(best.losses))
    )
    same = any(_same(score, best) for score in scores)
    if best.fooled and not same:
        return False
    if same and "dropout" in search.builder.in_words(plan):
        return False  # the same network, and the file says where its dropout is
    return min(score.loss for score in scores) <= best.loss + _MATCH_ADVANTAGE


def _in_doubt(best: HypothesisScore, rival: HypothesisScore) -> str:
    return (
        "The weights do not show which skip connections the network has. With other ones it fits "
        f"the images about as well, yet answers {rival.disagreements(best)} of "
        f"{len(best.losses):,} differently, so the results may be those of another network than "
        "yours. Supply the model's own code (--arch file.py:Class), or export the model as ONNX."
    )


def _same(first: HypothesisScore, second: HypothesisScore) -> bool:
    return torch.allclose(first.logits, second.logits, rtol=1e-3, atol=1e-3)


def _unused(stages: Sequence[ChainStage], layers: list[LayerWeights]) -> str:
    used = {layer for stage in stages for layer in stage.stored}
    return ", ".join(layer.name[:80] for layer in layers if layer not in used)


def _candidate(
    finding: _Finding,
    layers: list[LayerWeights],
    built_in: Preprocessing | None,
    class_names: Sequence[str],
    *,
    named: bool,
) -> Candidate:
    guess = finding.guess
    assumed = {} if named else {"architecture": finding.sentence}
    if built_in and len(built_in.mean) not in (1, guess.shape[0]):
        built_in = None
    if guess.preprocessing and not built_in:
        assumed["preprocessing"] = (
            f"The file does not state its preprocessing. That of {guess.title} is assumed: "
            f"{guess.preprocessing}."
        )
    nodes = guess.nodes(layers)
    candidate = Candidate.of_graph(
        nodes,
        guess.shape,
        guess.name,
        preprocessing=built_in or guess.preprocessing,
        fit=guess.fit,
        assumed=assumed,
        warnings=finding.warnings,
    )
    if class_names:
        with torch.no_grad():
            outputs = candidate.network(torch.zeros(1, *guess.shape, device="cpu")).numel()
        if max(outputs, 2) == len(class_names):
            return replace(candidate, class_names=tuple(class_names))
    return candidate
