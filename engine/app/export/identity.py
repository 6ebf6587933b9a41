"""Ties a model in a report to the files that are exported from it."""

from fissure.engine.importers.seal import CHECKSUM, blank_seal
from fissure.engine.models.checksum import model_checksum
from fissure.engine.project.project import Project
from fissure.engine.project.store import LostRecord


def first_of_line(project: Project, model: str) -> str:
    """The model that this one goes back to, through any number of trainings and repairs."""
    line = [model]
    while (parent := project.model_info(line[-1]).parent) and parent not in line:
        line.append(parent)
    return line[-1]


def file_labels(project: Project, model: str) -> dict[str, str]:
    """The metadata by which an exported file names its model. The file must then be `sealed`."""
    checksum = model_checksum(project.load_model(model))
    source = project.model_info(first_of_line(project, model)).sha256
    labels = {CHECKSUM: checksum, "seal": blank_seal(checksum)}
    return labels | ({"source_sha256": source} if source else {})


def file_hash(project: Project, branch: str, id: str, sha256: str) -> str:
    """A run reads through checksums, so it has used what was hashed, unless format 1 held that."""
    if project.always_checked(branch, id):
        return sha256
    return f"{sha256} (when imported; then stored without checksums, so a change would not show)"


def identity_rows(project: Project, model: str) -> list[tuple[str, str]]:
    """What a report says of a model's identity and origin."""
    info, first = project.model_info(model), first_of_line(project, model)
    rows = [("SHA-256", file_hash(project, "models", model, info.sha256))] if info.sha256 else []
    rows.append(("Model checksum", _checksum_text(project, model)))
    if info.parent:
        rows.append(("Made from", project.model_info(info.parent).name))
        if source := project.model_info(first).sha256:
            rows.append(("SHA-256 of the first file", file_hash(project, "models", first, source)))
    return rows


def _checksum_text(project: Project, model: str) -> str:
    try:
        checksum = model_checksum(project.load_model(model))
    except LostRecord:
        return "None, since its weights were lost to damage"
    text = f"{checksum} (a file exported from it shows the same in Fissure)"
    if project.always_checked("models", model):
        return text
    return f"{text}. It was stored without checksums, so a change since the run would not show."
