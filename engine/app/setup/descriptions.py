"""What was understood of a model and its images, in words."""

from fissure.engine.data.info import DataInfo
from fissure.engine.data.shapes import is_large, shape_text
from fissure.engine.importers.preprocessing.sanity_checks import queries_class_order
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.guesses import LESSER, Guess, guesses_of
from fissure.engine.models.info import FREE_SIZE, ModelInfo
from fissure.engine.models.pipelines import PIPELINES
from fissure.engine.project.project import Project
from fissure.engine.report.style import first_few

_CAPABILITIES = {
    "gradients": "attacks that use gradients",
    "layers": "methods that look inside the layers",
    "training": "retraining",
}


def model_facts(model: ModelInfo) -> list[tuple[str, str]]:
    def marked(text: object, *topics: str) -> str:
        return f"{text} (assumed)" if model.assumed.keys() & topics else str(text)

    known = ARCHITECTURES.get(model.architecture)
    names = first_few(model.class_names)
    resizing = marked(_fit_text(model), "resizing")
    if "filter" in model.assumed and "resizing" not in model.assumed:
        resizing += "; only the filter is assumed"
    facts = [
        ("Model", model.name),
        ("Architecture", marked(known.title if known else model.architecture, "architecture")),
        ("Parameters", f"{model.parameters:,}"),
        ("Input", marked(shape_text(model.input_shape), FREE_SIZE)),
        ("Other sizes", resizing),
        ("Preprocessing", marked(model.preprocessing, "preprocessing")),
        ("Output", marked(model.output, "output")),
        ("Classes", marked(f"{model.classes}: {names}", "classes")),
    ]
    if model.preset in PIPELINES:
        facts.insert(3, ("Preset", marked(PIPELINES[model.preset].title, "preprocessing", *LESSER)))
    if model.repair:
        facts.append(("Repair in front", str(model.repair)))
    if missing := [text for need, text in _CAPABILITIES.items() if need not in model.capabilities]:
        facts.append(("Not available", "; ".join(missing)))
    return facts + ([("Checked", " ".join(model.notes))] if model.notes else [])


def _fit_text(model: ModelInfo) -> str:
    fit, (_, height, width) = model.fit, model.input_shape
    if fit.mode != "crop" or fit.crop_fraction < 1:
        return str(fit)
    part = "the central square" if height == width else "the largest central part of that shape"
    return f"cropped to {part}, and resized ({fit.interpolation})"


def open_guesses(project: Project, inputs: Inputs) -> list[Guess]:
    """The guesses to put to the user. The usual class order counts only if it is in doubt."""
    if not (inputs.model and inputs.data):
        return []
    model = project.model_info(inputs.model)
    in_doubt = any(map(queries_class_order, model.warnings))
    return [
        guess
        for guess in guesses_of(model, project.data_info(inputs.data))
        if in_doubt or not guess.is_usual
    ]


def assumptions(project: Project, inputs: Inputs) -> list[str]:
    model = project.model_info(inputs.model) if inputs.model else None
    found = list(model.assumed.values()) if model else []
    for data in (project.data_info(id) for id in (inputs.data, inputs.train_data) if id):
        found += data.notes
        if data.depth:
            found.append(data.depth.text(data.name))
        photographs = data.purpose == "evaluation" and data.shape is None
        stated = model and model.framing_stated and model.filter_stated
        if model and photographs and not stated and not model.assumed.keys() & LESSER:
            found.append(_conversion(data, model))  # as they always are: no cause for alarm
    return list(dict.fromkeys(found))


def warnings(project: Project, inputs: Inputs) -> list[str]:
    model = project.model_info(inputs.model) if inputs.model else None
    found = list(model.warnings) if model else []
    trained = [m for m in (model, *map(project.model_info, inputs.others)) if m and m.parent]
    for data in (project.data_info(id) for id in (inputs.data, inputs.train_data) if id):
        found += data.warnings
        if data.depth and data.depth.weakness:
            found.append(data.depth.doubt(data.name))
        if not data.labelled:
            found.append(
                f"No labels came with {data.name}, so the model's own predictions serve as labels. "
                "Accuracy is then unknown, and results show only whether "
                "predictions change, not whether they are right."
            )
        parts = map(project.data_info, project.ids("data"))
        if trained and any(part.split_from == data.sha256 for part in parts):
            found.append(
                f"A part of {data.name} was split off for training, so {trained[0].name} may have "
                "learnt from these very images. Score it on the evaluation part."
            )
        if data.purpose == "evaluation" and not data.set_aside:
            found.append(data.split_text())
        if model and data.purpose == "evaluation" and _needs_unusual_conversion(data, model):
            found.append(_conversion(data, model))
    return list(dict.fromkeys(found + _differing_depths(project, inputs)))


def _needs_unusual_conversion(data: DataInfo, model: ModelInfo) -> bool:
    """Photos are always resized, which is no cause for alarm if it is known how."""
    if data.shape is None or data.shape == model.input_shape:
        return False
    photos = is_large(max(data.shape[1:])) and data.shape[0] == model.input_shape[0]
    return not (photos and model.framing_stated and model.filter_stated)


def _differing_depths(project: Project, inputs: Inputs) -> list[str]:
    own, other = (id and project.data_info(id).depth for id in (inputs.data, inputs.train_data))
    if not (own and other) or own.bits == other.bits:
        return []
    return [
        f"The evaluation images are read at {own.bits} bits and the training images at "
        f"{other.bits}. If they come from one source, state one bit depth for both."
    ]


def _conversion(data: DataInfo, model: ModelInfo) -> str:
    made = f"Images are made {shape_text(model.input_shape)}"
    if not data.shape or data.shape[1:] != model.input_shape[1:]:
        return f"{made}: {_fit_text(model)}."
    if data.shape[0] == 1:
        return f"{made}: the grey channel is repeated."
    if model.input_shape[0] == 1:
        return f"{made}: each colour becomes its brightness."
    return f"{made}: the fourth channel is taken as transparency."
