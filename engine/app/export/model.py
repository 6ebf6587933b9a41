"""One of a project's models as an ONNX or safetensors file."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fissure.engine.app.export.identity import file_labels
from fissure.engine.core.errors import UserError
from fissure.engine.core.files import replacing
from fissure.engine.core.progress import Work, within
from fissure.engine.importers.seal import CHECKSUM, sealed
from fissure.engine.jobs.method import Takes, method_named
from fissure.engine.methods.training.outcome import SETBACKS
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.opaque import Opaque
from fissure.engine.models.runtime_backed import RuntimeBacked
from fissure.engine.project.project import Project

MODEL_SUFFIXES = (".onnx", ".safetensors")
_CHECKED = 16  # images on which an ONNX file must agree with the model
_DRAWS_AFRESH = (
    "The file makes its random choices afresh each time, where Fissure takes them from the image's "
    "pixels. So one image can get different answers, and a saved attack may not always fool it."
)


def model_for_export(project: Project, run: str) -> tuple[str, list[str]]:
    """The model that the run made, or else the one that it tested; and a word on which."""
    info = project.run_info(run)
    trains = Takes.TRAINING in method_named(info.method).takes
    if project.model_made_by(run) or trains or not info.inputs.model:
        return project.model_of_run(run), []
    name = project.model_info(info.inputs.model).name
    return info.inputs.model, [f"Run {run} made no model, so this is the one it tested: {name}."]


def export_model(project: Project, model_id: str, target: Path) -> Work[list[str]]:
    """Returns anything that the user should know about the file."""
    # Imported here, because ONNX takes a second to load.
    from fissure.engine.exporters.onnx import to_onnx
    from fissure.engine.exporters.safetensors import to_safetensors

    model = project.load_model(model_id)
    check_exportable(model, target.suffix.lower())
    labels = file_labels(project, model_id)
    warned: list[str] = []
    if target.suffix.lower() == ".onnx":
        sample = _sample(project, model_id)
        if (repair := model.info.repair) and repair.random:
            sample, warned = sample[: max(_CHECKED // repair.passes, 2)], [_DRAWS_AFRESH]
        work = to_onnx(model.placed(torch.device("cpu")), sample, labels)
        content = yield from within(work, 0, 1, "Exporting")
    else:
        content, warned = to_safetensors(model, labels)
    with replacing(target) as file:
        file.write(sealed(content, labels[CHECKSUM]))
    return warned + _setbacks(project, model_id)


def _setbacks(project: Project, model: str) -> list[str]:
    """A file leaves its result behind, so the export repeats that the model is no improvement."""
    makers = (run.id for run in project.runs() if project.model_made_by(run.id) == model)
    return [
        f"Run {run} found that this model {SETBACKS[setback]}."
        for run in makers
        if (setback := project.result(run).summary.get("setback")) in SETBACKS
    ]


def check_exportable(model: Classifier, suffix: str) -> None:
    repair = model.info.repair
    if repair and suffix != ".onnx":
        raise UserError(
            f"{model.info.name} repairs its input first, which a file of weights cannot hold.",
            "Export it as ONNX, or export the model that it was made from, whose weights are the "
            "same.",
        )
    if isinstance(model.network, RuntimeBacked):
        raise UserError(
            f"{model.info.name} runs in its own runtime, and Fissure has not changed it.",
            "Use the file that it came from.",
        )
    if isinstance(model.network, Opaque) and (model.network.kind == "onnx" or suffix != ".onnx"):
        raise UserError(
            f"The layers of {model.info.name} cannot be reached, so Fissure has not changed them.",
            "Use the file that it came from.",
        )


def _sample(project: Project, model: str) -> Tensor:
    for data in project.ids("data"):
        with suppress(UserError):  # images of other classes
            return torch.from_numpy(project.data_images(data, model, None).head(_CHECKED).images())
    shape = (_CHECKED, *project.model_info(model).input_shape)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
