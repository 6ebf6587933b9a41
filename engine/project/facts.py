"""What was understood of a model and its images, in words."""

from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.info import ModelInfo, shape_text
from fissure.engine.project.project import Project
from fissure.engine.runs import Inputs

_CLASSES_NAMED = 12


def model_facts(model: ModelInfo) -> list[tuple[str, str]]:
    def marked(topic: str, text: object) -> str:
        return f"{text} (assumed)" if topic in model.assumed else str(text)

    known = ARCHITECTURES.get(model.architecture)
    names = ", ".join(model.class_names[:_CLASSES_NAMED]) + ", …" * (model.classes > _CLASSES_NAMED)
    return [
        ("Model", model.name),
        ("Architecture", marked("architecture", known.title if known else model.architecture)),
        ("Parameters", f"{model.parameters:,}"),
        ("Input", shape_text(model.input_shape)),
        ("Preprocessing", marked("preprocessing", model.preprocessing)),
        ("Output", model.output),
        ("Classes", marked("classes", f"{model.classes}: {names}")),
    ]


def assumptions(project: Project, inputs: Inputs) -> list[str]:
    return list(project.model_info(inputs.model).assumed.values()) if inputs.model else []


def warnings(project: Project, inputs: Inputs) -> list[str]:
    model = project.model_info(inputs.model) if inputs.model else None
    found = list(model.warnings) if model else []
    for data in (project.data_info(id) for id in (inputs.data, inputs.train_data) if id):
        found += data.warnings
        if data.purpose == "evaluation" and not data.set_aside:
            found.append(data.split_text())
        if model and data.purpose == "evaluation" and data.shape != model.input_shape:
            found.append(f"Images are made {shape_text(model.input_shape)}: {model.fit}.")
    return found
