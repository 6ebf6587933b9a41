"""From a file to the networks that it might mean, each checked against ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from onnx import GraphProto, ModelProto, ValueInfoProto

from fissure.engine.data.dataset import Sample
from fissure.engine.errors import UserError, first_line, reading
from fissure.engine.models.classifier import without_final_activation
from fissure.engine.models.graph import GraphBuilder, Node
from fissure.engine.models.info import Fit, ModelOptions, Output, shape_text
from fissure.engine.models.network import Network
from fissure.engine.models.onnx_import.document import Document
from fissure.engine.models.onnx_import.feeds import Feed, feeds
from fissure.engine.models.onnx_import.heads import Head, chosen_head, heads, score_count
from fissure.engine.models.onnx_import.metadata import Metadata
from fissure.engine.models.onnx_import.runtime import (
    LEAST_PROBABILITY,
    RuntimeNetwork,
    Settings,
    require_self_contained,
)
from fissure.engine.models.onnx_import.session import Refusal, Session
from fissure.engine.models.onnx_import.translation import Translation
from fissure.engine.models.onnx_import.values import Unsupported
from fissure.engine.models.source import Candidate

TOLERANCE = 1e-3  # of an image's largest score; rounding alone gives about a thousandth of this
_USUAL_SIZE = (224, 224)
_LONGEST_FREE_SIDE = 1024
_RUNTIME_BATCH = 64
_ORDERS = {"nchw": "channels first", "nhwc": "channels last"}


def candidates(
    document: Document, sample: Sample, options: ModelOptions
) -> Iterator[Candidate | None]:
    name, metadata = document.path.name, Metadata(document.model)
    channels, *size = sample.dataset.info.shape or (3, *_USUAL_SIZE)
    height, width = metadata.size() or (size if max(size) <= _LONGEST_FREE_SIDE else _USUAL_SIZE)
    with reading(document.path, "ONNX"):
        require_self_contained(document.model)
        readings = feeds(document.model.graph, name, (channels, height, width), options.layout)
    importer, failures = _Importer(document, sample, options), []
    for feed in readings:
        yield None
        try:
            with reading(document.path, "ONNX"):
                candidate = importer.candidate(feed)
        except UserError as failure:
            failures.append(failure)
            continue
        assumed = {}
        if feed.free_size and not metadata.size():
            assumed["input size"] = (
                f"The file leaves the size of its images free. It is given {shape_text(feed.shape)}"
                " ones."
            )
        if len({other.layout for other in readings}) > 1:
            assumed["layout"] = (
                "The file's input could have its channels first or last. It is given images with "
                f"{_ORDERS[feed.layout]}."
            )
        yield replace(
            candidate,
            assumed=assumed,
            notes=(*document.notes, *candidate.notes),
            preprocessing=metadata.preprocessing(feed.shape[0], feed.dtype != "float32"),
            class_names=metadata.class_names(max(importer.classes, 2)),
        )
    if len(failures) == len(readings):
        raise failures[0]


class _Importer:
    def __init__(self, document: Document, sample: Sample, options: ModelOptions) -> None:
        self._document, self._sample, self._options = document, sample, options
        self._name = document.path.name
        self.classes = 0

    def candidate(self, feed: Feed) -> Candidate:
        # First, because it finds what is past a limit without running anything.
        translation = Translation(self._document, feed)
        found = heads(self._document.model.graph)
        content = _with_outputs(self._document.model, [head.scores for head in found])
        images = _probes(self._sample, feed)
        try:
            session = Session(content)
        except Refusal as error:
            raise UserError(
                f"{self._name} is not a model that ONNX Runtime can load ({error}).",
                "Export it again, with ONNX's standard operators only.",
            ) from error
        try:
            head = self._head(session, feed, images, found)
            expected = session.rows(feed, images, head.scores)
        except Refusal as error:
            raise UserError(
                f"{self._name} does not run on {shape_text(feed.shape)} images ({error}).",
                "Choose the images that this model was made for, or export it again.",
            ) from error
        if not np.isfinite(expected).all(1).any():
            raise UserError(
                f"{self._name} gives scores that are not numbers.",
                "Its weights may be damaged: copy or export it again.",
            )
        self.classes = expected.shape[1]
        kind = self._kind(head, expected)
        output = head.output if kind == "logits" else kind
        architecture = f"ONNX graph (opset {self._document.opset})"
        try:
            nodes = translation.nodes(head.scores)
            network = Network(nodes)
            note = _agreement(network, images, expected)
        except (Unsupported, RuntimeError, AssertionError) as error:
            settings = Settings(feed, head.scores, kind, _at_once(session, feed, images, head))
            fallback = RuntimeNetwork(content, settings, session)
            return Candidate(fallback, feed.shape, architecture, output, warnings=_warning(error))
        if kind == "probabilities":
            network = Network(_with_logits(nodes, self.classes))
        return Candidate(network, feed.shape, architecture, output, notes=(note,))

    def _head(self, session: Session, feed: Feed, images: np.ndarray, found: list[Head]) -> Head:
        names = list(dict.fromkeys(head.scores for head in found))
        (outputs,) = session.run(feed, images[:1], names)
        tensors = dict(zip(names, outputs, strict=True))
        counts = {head: score_count(tensors[head.scores], feed.batch or 1) for head in found}
        classes = len(self._sample.dataset.info.class_names)
        return chosen_head(self._name, counts, self._options.head, classes)

    def _kind(self, head: Head, scores: np.ndarray) -> Output:
        """Probabilities that no closing softmax makes, such as an ensemble's mean."""
        if head.output != "logits":
            return "logits"
        sums_to_one = scores.shape[1] > 1 and np.allclose(scores.sum(1), 1, atol=1e-3)
        found = "probabilities" if sums_to_one and scores.min() >= 0 else "logits"
        return self._options.output or found


class _Disagreement(Unsupported):
    pass


def _with_outputs(model: ModelProto, names: Sequence[str]) -> bytes:
    """Protobuf merges messages that are joined end to end, which saves a copy of the weights."""
    present = {output.name for output in model.graph.output}
    added = [ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present]
    return (
        model.SerializeToString() + ModelProto(graph=GraphProto(output=added)).SerializeToString()
    )


def _probes(sample: Sample, feed: Feed) -> np.ndarray:
    """Real images and noise, on each of the scales that a model may expect."""
    noise = np.random.default_rng(0).random((2, *feed.shape), np.float32)
    real = np.resize(sample.head(3).images(feed.shape, Fit()), (3, *feed.shape))
    if feed.dtype != "float32":
        return (np.concatenate([real, noise]) * 255).round()
    return np.stack([real[0], real[1] * 4 - 2, real[2] * 255, noise[0], noise[1] * 4 - 2])


def _agreement(network: Network, images: np.ndarray, expected: np.ndarray) -> str:
    with torch.no_grad():
        found = torch.cat([network(part) for part in torch.from_numpy(images).split(3)]).numpy()
    if found.shape != expected.shape:
        raise _Disagreement("another number of scores")
    finite = np.isfinite(expected)
    found, expected = np.where(finite, found, 0), np.where(finite, expected, 0)
    gaps, sizes = np.abs(found - expected).max(1), np.abs(expected).max(1)
    if not (gaps <= TOLERANCE * sizes + 1e-5).all():
        raise _Disagreement(f"scores that differ by up to {gaps.max():.2g}")
    return (
        f"Checked against ONNX Runtime on {len(images)} inputs: the largest difference is "
        f"{gaps.max():.1e}, in scores of up to {sizes.max():,.1f}."
    )


def _at_once(session: Session, feed: Feed, images: np.ndarray, head: Head) -> int:
    """Some files call their batch free, and yet work on one image only, or mix the images."""
    try:
        alone, together = (session.rows(feed, images, head.scores, n) for n in (1, _RUNTIME_BATCH))
    except Refusal:
        return 1
    alike = alone.shape == together.shape and np.allclose(alone, together, 1e-4, 1e-5)
    return _RUNTIME_BATCH if alike else 1


def _warning(error: Exception) -> tuple[str]:
    if isinstance(error, _Disagreement):
        cause = f"Fissure's translation of the model disagrees with ONNX Runtime ({error})."
    elif isinstance(error, Unsupported):
        cause = f"The model has operators that Fissure cannot translate: {error}."
    else:
        cause = f"Fissure's translation of the model does not run ({first_line(error)})."
    return (
        f"{cause} It runs in ONNX Runtime instead, so only the methods that need neither "
        "gradients nor layers are available.",
    )


def _with_logits(nodes: list[Node], classes: int) -> list[Node]:
    """For a graph that gives probabilities."""
    kept, output = without_final_activation(nodes)
    if output != "logits":
        return kept
    graph = GraphBuilder()
    graph.nodes, x = list(nodes), len(nodes)
    if classes == 1:
        x = graph.add("Concat", graph.add("Binary", graph.constant(1), x, function="sub"), x, dim=1)
    x = graph.add("Hardtanh", x, min_val=LEAST_PROBABILITY, max_val=1.0)
    return graph.finish(graph.add("Unary", x, function="log"))
