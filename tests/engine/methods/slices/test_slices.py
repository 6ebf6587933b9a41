"""The method, from files to the summary and the report."""

import csv
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import fissure
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.methods.slices.properties import measured
from fissure.engine.methods.slices.state import found_slices, members
from fissure.engine.results.blocks import Finding, Note, matching
from tests.support import CPU, demo_network, plain

SITE = "<b>quay</b> {0}"
PLANTED = np.arange(150) % 5 == 0


@pytest.fixture(scope="module")
def spoilt(digits):
    """Digits of which every fifth is nearly black, and whether plain PyTorch gets each right."""
    images = np.where(PLANTED[:, None, None], digits[0][:150] // 40, digits[0][:150])
    with torch.no_grad():
        answers = demo_network()(torch.from_numpy(images[:, None]) / 255).argmax(1).numpy()
    return images, digits[1][:150], answers == digits[1][:150]


def run_on(data):
    return fissure.run("slices", plain(demo_network()), data)


def test_a_column_of_the_table_leads_to_its_images_and_stays_text(spoilt, tmp_path):
    images, labels, right = spoilt
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "label", "Site"])
        for row, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / f"{row}.png")
            table.writerow([f"{row}.png", labels[row], SITE if PLANTED[row] else "dock"])
    run = run_on(tmp_path / "labels.csv")
    (found,) = run.summary["slices"]
    assert (found["name"], found["images"]) == (f"site = {SITE}", 30)
    assert found["accuracy"] == pytest.approx(right[PLANTED].mean())
    assert found["rest_accuracy"] == pytest.approx(right[~PLANTED].mean())

    project = run._project
    (finding,) = (one for one in project.result(run.id).blocks if isinstance(one, Finding))
    shown = project.stage_images(project.sets_of(run.id)[0])
    opened = shown.take(matching(finding.images, shown.table()))
    assert set(project.source_columns(opened)["source_site"]) == {SITE}
    job = Job(project, project.run_info(run.id), CPU)
    assert members(job, *found_slices(job)).source.tolist() == opened.source.tolist()

    run.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;b&gt;quay&lt;/b&gt; {0}" in page and "<b>quay" not in page


def test_a_level_of_folders(spoilt, tmp_path):
    for row, (image, label, _) in enumerate(zip(*spoilt, strict=True)):
        folder = tmp_path / f"camera{1 + PLANTED[row]}" / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row}.png")
    assert [one["name"] for one in run_on(tmp_path).summary["slices"]] == ["camera = camera2"]


def test_the_size_of_the_original(digits, tmp_path):
    for row, (image, label) in enumerate(zip(digits[0][:100], digits[1], strict=False)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        turned = Image.fromarray(image).rotate(90).resize((56, 60))
        (turned if PLANTED[row] else Image.fromarray(image)).save(
            tmp_path / str(label) / f"{row}.png"
        )
    first = run_on(tmp_path).summary["slices"][0]
    assert (first["name"], first["images"]) == ("size > 40 (large)", 20)


def test_the_pixels_alone_even_if_it_is_stopped_again_and_again(spoilt):
    run = run_on(fissure.load_data(*spoilt[:2]))
    (found,) = run.summary["slices"]
    assert "dark" in found["name"] and found["images"] == 30
    project = run._project
    again = runner.start(project, "slices", {}, project.run_info(run.id).inputs)
    for fraction in (0.3, 0.76, 0.92, 0.95):
        with closing(runner.execute(project, again, CPU)) as work:
            next(step for step in work if step.fraction >= fraction)
    assert finish(runner.execute(project, again, CPU)).summary == run.summary


@pytest.mark.parametrize(("count", "told"), [(400, "would have stood out at"), (1, "too few")])
def test_a_sound_set_says_what_could_have_been_found(digits, count, told):
    run = run_on(fissure.load_data(digits[0][:count], digits[1][:count]))
    notes = [one.text for one in run._project.result(run.id).blocks if isinstance(one, Note)]
    assert run.summary["slices"] == [] and told in notes[0]


def test_images_without_labels_are_refused(digits):
    with pytest.raises(fissure.UserError, match="without labels"):
        run_on(fissure.load_data(digits[0][:20]))


def test_each_property_follows_its_own_cause():
    noise = np.random.default_rng(0).random((3, 64, 64), np.float32)
    photo = ndimage.gaussian_filter(noise, (0, 0.5, 0.5))
    blurred, red = ndimage.gaussian_filter(photo, (0, 2, 2)), photo * [[[1]], [[0.5]], [[0.5]]]
    versions = np.stack([photo, photo / 4, blurred, red, 0 * photo]).astype(np.float32)
    found = {name: values.numpy() for name, values in measured(torch.from_numpy(versions)).items()}
    assert found["brightness"][:3] == pytest.approx([50, 12.5, 50], rel=0.03)
    assert found["sharpness"][1] == pytest.approx(found["sharpness"][0], rel=0.1)
    assert found["sharpness"][2] < 0.7 * found["sharpness"][0]
    assert found["warmth"][[0, 3]] == pytest.approx([0, 33], abs=1.5)
    assert all(np.isfinite(values).all() for values in found.values())
