"""A model with its detector, as ONNX with the outputs `logits`, `score` and `flagged`."""

import numpy as np
import onnx
import torch
from onnx import compose, helper, numpy_helper
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.exporters.onnx import INPUT, OUTPUT, TOLERANCE, labelled, traced
from fissure.engine.importers.onnx.feeds import OnnxFeed
from fissure.engine.importers.onnx.session import OrtError, OrtSession
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.guard import Guard, Poll

OUTPUTS = (OUTPUT, "score", "flagged")
# Runtimes round differently, which can turn a mutant's vote on an image that lies on its boundary.
_SCORE_TOLERANCE = 0.02
_OTHER_WAY = "Export the model alone: give project:ID in place of the run."


def guarded_to_onnx(
    model: Classifier, guard: Guard, images: Tensor, facts: dict[str, str]
) -> Steps[bytes]:
    """Returns the file's content, once ONNX Runtime has judged `images` as the detector does."""
    draws = ImageDraws(0, range(len(images)), images.device)
    expected = yield from holding_at(0.1, guard.examine(images, draws))
    expected[OUTPUT] = model.logits(images).numpy()
    yield 0.3
    example = torch.zeros(2, *model.info.input_shape, device="cpu")
    if guard.poll:
        document = _with_poll(model, guard, guard.poll, example)
    else:
        document = traced(model, guard.run, {INPUT: example}, OUTPUTS)
    del document.graph.output[:]
    kinds = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL)
    shapes: tuple[list[str | int], ...] = (["batch", model.info.classes], ["batch"], ["batch"])
    document.graph.output.extend(map(helper.make_tensor_value_info, OUTPUTS, kinds, shapes))
    content = labelled(document, model, facts).SerializeToString()
    yield 0.6
    _check(content, model, images.numpy(), expected)
    return content


def _with_poll(model: Classifier, guard: Guard, poll: Poll, example: Tensor) -> onnx.ModelProto:
    """Traces three parts, and joins them: the shared layers, a Scan over the poll, the decision."""
    with torch.no_grad():
        logits, *values = guard.run(example)
        rows = {f"row{n}": table[0] for n, table in enumerate(poll.tables)}
        answers = torch.stack([poll.ask(*values, *rows.values())] * len(poll.tables[0]))
    shared = {f"shared{n}": value for n, value in enumerate(values)}
    document = traced(model, guard.run, {INPUT: example}, (OUTPUT, *shared))
    body = traced(model, poll.ask, shared | rows, ("answer",), batched=dict.fromkeys(shared, 0))
    body = _nested(body.graph, "poll/", shared)
    body.output[0].type.tensor_type.ClearField("shape")
    given = {OUTPUT: logits, "answers": answers}
    end = traced(model, poll.decide, given, OUTPUTS[1:], {OUTPUT: 0, "answers": answers.ndim - 1})
    decision = _nested(end.graph, "decision/", given)
    tables = [numpy_helper.from_array(t.numpy(), f"table{n}") for n, t in enumerate(poll.tables)]
    names = [table.name for table in tables]
    scan = helper.make_node("Scan", names, ["answers"], body=body, num_scan_inputs=len(names))
    results = (helper.make_node("Identity", [f"decision/{n}"], [n]) for n in OUTPUTS[1:])
    document.graph.node.extend([scan, *decision.node, *results])
    document.graph.initializer.extend([*tables, *decision.initializer])
    return document


def _nested(graph: onnx.GraphProto, prefix: str, outer: dict[str, Tensor]) -> onnx.GraphProto:
    """The graph under names of its own, reading those of its inputs from the graph around it."""
    graph = compose.add_prefix_graph(graph, prefix)
    links = [helper.make_node("Identity", [name], [prefix + name]) for name in outer]
    inputs = [one for one in graph.input if one.name.removeprefix(prefix) not in outer]
    nodes = [*links, *graph.node]
    return helper.make_graph(nodes, prefix, inputs, graph.output, graph.initializer)


def _check(
    content: bytes, model: Classifier, images: np.ndarray, expected: dict[str, np.ndarray]
) -> None:
    name, shape = model.info.name, model.info.input_shape
    feed = OnnxFeed(name=INPUT, shape=shape, dims=(1, *shape))
    try:
        session = OrtSession(content)
        parts = [
            *session.run(feed, images[:1], OUTPUTS),
            *session.run(feed, images[1:], OUTPUTS, 3),
        ]
    except OrtError as refusal:
        cause = f"ONNX Runtime cannot run {name} with its detector, so nothing was written"
        raise UserError(f"{cause}: {refusal}.", _OTHER_WAY) from refusal
    logits, score, flagged = map(np.concatenate, zip(*parts, strict=True))
    allowed = TOLERANCE * max(float(np.abs(expected[OUTPUT]).max()), 1)
    if not (
        np.allclose(logits, expected[OUTPUT], rtol=0, atol=allowed)
        and np.allclose(score, expected["score"], rtol=0, atol=_SCORE_TOLERANCE)
        and np.array_equal(flagged, expected["flagged"])
    ):
        raise UserError(
            f"As ONNX, {name} and its detector give other answers, so nothing was written.",
            _OTHER_WAY,
        )
