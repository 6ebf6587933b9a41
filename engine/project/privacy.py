"""Takes private data out of a record: the photos' metadata, and the paths of a computer.

The hash of imported images or of a model is that of the user's own files, and stays as it is. So
the same files are still recognised when they are added again.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import numpy as np

from fissure.engine.core.errors import UserError
from fissure.engine.core.local_paths import json_without_paths, may_hold_path, starts_at_root
from fissure.engine.core.records import Record, to_json
from fissure.engine.data.decoding import decode
from fissure.engine.data.metadata.strip import as_png, without_metadata
from fissure.engine.importers.pytorch.user_code.local_traces import folder_alias
from fissure.engine.importers.pytorch.user_code.program import Program, ProgramSpec
from fissure.engine.importers.pytorch.user_code.stored_program import without_what_never_runs
from fissure.engine.project.stored_images import can_be_decoded, file_arrays, files_in

_IMAGES = re.compile(r"data/[^/]+/images/\d+")
_DATA_INFO = re.compile(r"data/[^/]+/info")
_NETWORK = re.compile(r"models/[^/]+/network/.+")
_USERS_OWN_WORDS = re.compile(r"(runs|models)/[^/]+/label")
_RUN_INFO = re.compile(r"runs/[^/]+/info")
_FILE_SETTINGS = {"plan": "file", "ask": "photo"}  # by method


def without_private_data(key: str, record: Record) -> Record:
    """Return a record of format 1 as it may be handed on. Doing it twice changes nothing more."""
    if _IMAGES.fullmatch(key) and "files" in record.arrays:
        files = [_stripped_if_sound(content) for content in files_in(record.arrays)]
        return Record(record.meta, file_arrays(files))
    if _DATA_INFO.fullmatch(key) and "file" in record.arrays:
        record = _with_short_file_names(record)
    return without_local_paths(key, record)


def without_local_paths(key: str, record: Record) -> Record:
    """Return a record whose texts name files, but not the folders that they lie in."""
    if _NETWORK.fullmatch(key) or _USERS_OWN_WORDS.fullmatch(key):
        return record
    json, is_run = to_json(record.meta), _RUN_INFO.fullmatch(key)
    if not (is_run or may_hold_path(json.decode())):
        return record
    meta = msgspec.json.decode(json)
    # A plan's schedule, or a try's photo, is stored with its run, which resumes without the file.
    setting = is_run and isinstance(meta, dict) and _FILE_SETTINGS.get(meta.get("method", ""))
    if setting and meta["params"].get(setting):
        meta["params"][setting] = re.split(r"[\\/]", meta["params"][setting])[-1]
    return Record(json_without_paths(meta), record.arrays)


def _stripped_if_sound(content: bytes) -> bytes:
    """Format 1 has no checksums, and one damaged image must not keep a project from migrating.

    Its metadata cannot be told from its pixels, so none of its bytes are kept.
    """
    if not can_be_decoded(content):
        return b""
    try:
        return without_metadata(content)
    except UserError:  # its 16-bit values would change, and format 1 used only eight bits
        return as_png(decode(content))


def _with_short_file_names(record: Record) -> Record:
    """Loose pictures were named from the folder that they shared, which could be the root."""
    if not re.fullmatch(r"[\d,]+ pictures", msgspec.json.decode(to_json(record.meta))["name"]):
        return record
    names = [
        name.rpartition("/")[2] if starts_at_root(name) else name for name in record.arrays["file"]
    ]
    return Record(record.meta, {**record.arrays, "file": np.array(names)})


def model_files_without_paths(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Clean the files that an opaque network is made from, without running any of them."""
    with suppress(Exception):  # what cannot be read will be refused when it is loaded
        # Imported here, because each loads a large library.
        if content := files.get("model.onnx"):
            from fissure.engine.importers.onnx import annotations as onnx

            return {**files, "model.onnx": onnx.without_annotations(content)}
        if content := files.get("model.tflite"):
            from fissure.engine.importers.tflite import annotations as tflite

            return {**files, "model.tflite": tflite.without_annotations(content)}
        settings = msgspec.json.decode(files["settings.json"])
        program = Program(msgspec.convert(settings["recipe"], ProgramSpec), files)
        settings["recipe"]["folder"] = folder_alias(program.recipe.folder)
        return {**without_what_never_runs(program), "settings.json": to_json(settings)}
    return dict(files)
