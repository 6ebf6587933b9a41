"""What a model is known by, in a report and in the files that are exported from it."""

import hashlib

import msgspec

from fissure.engine.models.classifier import Classifier
from fissure.engine.models.opaque import Opaque


def model_checksum(model: Classifier) -> str:
    """The SHA-256 of all that decides its answers, which one file alone does not.

    Signed reports hold this value, so what goes into it may never change.
    """
    info = model.info
    digest = hashlib.sha256()

    def add(value: object) -> None:
        digest.update(msgspec.json.encode(value, order="sorted"))

    add((info.input_shape, info.preprocessing, info.repair, info.class_names))
    if isinstance(model.network, Opaque):
        add((info.layout, info.head))
        add({name: hashlib.sha256(part).hexdigest() for name, part in model.network.parts.items()})
        return digest.hexdigest()
    for node in model.graph.nodes():
        add((node.op, node.inputs, dict(node.args)))
        for name, tensor in sorted(node.tensors.items()):
            add((name, list(tensor.shape)))
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
