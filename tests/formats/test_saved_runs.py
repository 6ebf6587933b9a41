"""Today's code describes, exports and reports every run that a release saved."""

import csv
import hashlib
import html
import json

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from fissure.engine.app.export.identity import identity_rows
from fissure.engine.app.export.report import write_report
from fissure.engine.app.export.runs import export_run
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.core.records import to_json
from fissure.engine.jobs import runner
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Headline, Verdict
from tests.formats.contents import PROJECTS, unpacked
from tests.formats.watching import no_field_dropped, read_in_describing

_STRICTNESS = ("pass", "inconclusive", "fail")
_ROUNDING = 1e-3
_MAY_LACK_ROWS = {"plan", "reproduce", "retrain-groups", "mutants"}  # they hand on no images
_MAY_LACK_ROWS |= {"deephunter", "deepxplore", "dlfuzz", "adapt"}  # so short a search may find none


@pytest.fixture(scope="module", params=PROJECTS, ids=lambda path: path.stem)
def saved(request):
    return request.param


@pytest.fixture(scope="module")
def project(saved, tmp_path_factory):
    opened = Project.open(unpacked(saved, tmp_path_factory.mktemp("format")), read_only=True)
    yield opened
    opened.file.close()


@pytest.fixture(scope="module")
def expected(saved):
    return json.loads(saved.with_suffix(".json").read_text("utf-8"))


def criterion_name(criterion):
    return criterion["criterion"], criterion["class"], criterion.get("condition")


def changes(found, stored, place):
    """Where a summary has lost or changed something. Keys may be added, and rules made stricter."""
    key = place.rpartition(".")[2]
    if key == "departures":  # prose, which may be reworded
        return
    if key == "verdict" and stored in _STRICTNESS:
        same = found in (stored, "inconclusive")
    elif key == "doubts":
        same = set(found) >= set(stored)
    elif key == "state" and "criteria" in place:
        same = found in (stored, "open")
    elif key == "criteria":
        today = {criterion_name(one): one for one in found}
        for one in stored:
            name = criterion_name(one)
            yield from changes(today.get(name), one, f"{place}[{name}]")
        return
    elif stored and found and isinstance(stored, list) and key.endswith(("_interval", "bounds")):
        same = found[0] <= stored[0] + _ROUNDING and found[1] >= stored[1] - _ROUNDING
    elif isinstance(stored, dict) and isinstance(found, dict):
        for name, value in stored.items():
            yield from changes(found.get(name, "missing"), value, f"{place}.{name}")
        return
    elif isinstance(stored, list) and isinstance(found, list) and len(found) == len(stored):
        for number, pair in enumerate(zip(found, stored, strict=True)):
            yield from changes(*pair, f"{place}[{number}]")
        return
    else:
        same = found == (pytest.approx(stored, abs=_ROUNDING) if type(stored) is float else stored)
    if not same:
        yield f"{place}: {stored!r} has become {found!r}"


def test_each_run_is_described_as_it_was(project, expected):
    changed = []
    with no_field_dropped():
        view = Project(project.records)  # with nothing read yet
        for model in view.ids("models"):
            view.load_model(model)
        for run, stored in expected["runs"].items():
            result, place = runner.as_it_stands(view, run), f"{stored['method']} (run {run})"
            changed += changes(json.loads(to_json(result.summary)), stored["summary"], place)
            sets = {(shown.key, shown.reference) for shown in view.result(run).sets}
            assert {(shown.key, shown.reference) for shown in result.sets} >= sets, place
    assert changed == []


def test_each_record_is_found_under_its_name(saved, project):
    reads = json.loads(saved.with_suffix(".reads.json").read_text("utf-8"))
    unread = [key for run in reads for key in set(reads[run]) - {*read_in_describing(project, run)}]
    assert unread == []


def own_runs(project):
    return [run for run in project.runs() if not run.parent]


def stored_rows(project, run):
    """The shards of the sets that a run hands on, as they lie in the file."""
    records = project.records
    keys = (shown.key for shown in project.result(run).sets if not shown.reference)
    shards = [shard for key in keys for shard in records.under(f"{key}/shards")]
    return [{name: records.array(key, name) for name in records.names(key)} for key in shards]


def test_each_run_exports_its_rows(project, expected, tmp_path):
    without_rows = set()
    for run in own_runs(project):
        if not (shards := stored_rows(project, run.id)):
            with pytest.raises(UserError, match="has no images"):
                finish(export_run(project, run.id, tmp_path / "none.npz"))
            without_rows.add(run.method)
            continue
        for name in ("rows.npz", "rows.csv"):
            finish(export_run(project, run.id, tmp_path / name))
        with np.load(tmp_path / "rows.npz") as file:
            arrays = dict(file) | {"label": file["labels"]}
        with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
            lines = list(csv.DictReader(file))
        start = 0
        for shard in shards:
            rows = slice(start, start := start + len(shard["source"]))
            for column, values in shard.items():
                place = f"{run.method} (run {run.id}): {column}"
                if column == "images" and values.dtype == np.uint8:
                    np.testing.assert_allclose(
                        arrays[column][rows], values / 255, 1e-6, 0, True, place
                    )
                elif column != "position":
                    np.testing.assert_array_equal(arrays[column][rows], values, place)
                if column != "position" and values.ndim == 1:
                    assert_cells([line[column] for line in lines[rows]], values, place)
        assert len(lines) == len(arrays["images"]) == start
        assert [line["label_name"] for line in lines] == list(map(str, arrays["labels"]))
        if len(sets := expected["runs"][run.id]["sets"]) == 1:
            assert hashlib.sha256(arrays["images"].tobytes()).hexdigest()[:12] == sets[0]["images"]
    assert without_rows <= _MAY_LACK_ROWS


def assert_cells(cells, values, place):
    if values.dtype.kind == "f":
        np.testing.assert_allclose(np.array(cells, float), values, rtol=1e-6, err_msg=place)
    else:
        assert cells == list(map(str, values.tolist())), place


def test_each_model_that_a_run_made_is_exported(project, expected, tmp_path):
    sample = project.data_images("1", "1", None).head(2).images()
    made = {run.id: model for run in project.runs() if (model := project.model_made_by(run.id))}
    assert len(made) >= (10 if project.file.path.name == "format-1.h5" else 1)
    for run, model in made.items():
        if project.model_info(model).repair:
            with pytest.raises(UserError, match="repairs its input"):
                finish(export_run(project, run, tmp_path / "model.safetensors"))
            continue
        for name in ("model.onnx", "model.safetensors"):
            finish(export_run(project, run, tmp_path / name))
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        checksum = session.get_modelmeta().custom_metadata_map["model_checksum"]
        assert dict(identity_rows(project, model))["Model checksum"].startswith(checksum)
        (logits,) = session.run(None, {session.get_inputs()[0].name: sample})
        np.testing.assert_allclose(logits, expected["models"][model], atol=_ROUNDING)
        records = project.records
        keys = records.under(f"models/{model}/network/tensors")
        stored = [records.array(key, name) for key in keys for name in records.names(key)]
        written = load_file(tmp_path / "model.safetensors").values()
        assert sorted(a.tobytes() for a in written) == sorted(a.tobytes() for a in stored)


def test_one_report_covers_every_run(project, tmp_path):
    runs = [run.id for run in own_runs(project)]
    finish(write_report(project, runs, tmp_path / "report.html"))
    page = html.unescape((tmp_path / "report.html").read_text("utf-8"))
    starts = [page.rindex(f"(run {run})</h2>") for run in runs]
    for run, start, end in zip(runs, starts, [*starts[1:], None], strict=True):
        section, blocks = page[start:end], runner.as_it_stands(project, run).blocks
        told = [block.sentence for block in blocks if isinstance(block, Verdict)]
        told += [block.value for block in blocks if isinstance(block, Headline)]
        assert [text for text in told if text not in section] == [], f"run {run}"
        assert ("was stopped before its end" in section) != project.run_info(run).complete
