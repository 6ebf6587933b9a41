"""The bit depth of a project's images: inferred, stated, changed, and weighed by an audit."""

import numpy as np
import pytest
from msgspec.structs import replace

import fissure
from fissure import resources
from fissure.engine.app.setup.request import Request, first_inputs, set_up
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.methods.ask.records import kept_subject
from fissure.engine.project.project import Project
from tests.engine.data.samples import deepened, encoded, read, write
from tests.engine.workflows.audit import subjects
from tests.support import CPU, demo_project

MODEL = ("--model", resources.DEMO_MODEL, "--scale", "1", "--mean", "0", "--std", "1")


def as_files(root, images, labels):
    pairs = enumerate(zip(images, labels, strict=True))
    return write(root, {f"{label}/{n:03d}.png": encoded(image) for n, (image, label) in pairs})


def as_array(path, images, labels):
    np.savez(path.with_suffix(".npz"), images=images, labels=labels)
    return path.with_suffix(".npz")


def seen(project, inputs, which="data"):
    images = project.data_images(getattr(inputs, which), inputs.model, None).images()
    return np.rint(images[:, 0] * 255)


def changed(project, **request):
    return finish(set_up(project, Request(**request), first_inputs(project), CPU))


def test_digits_of_any_depth_stand_an_attack_as_they_do_in_eight_bits(digits, tmp_path):
    def under_fgsm(name, images):
        data = as_files(tmp_path / name, images, digits[1][:50])
        return fissure.run("fgsm", resources.DEMO_MODEL, data, epsilon="8/255").summary

    plain = under_fgsm("8", digits[0][:50])
    assert plain["robust_accuracy"] > 0.85
    for bits in (12, 14):
        assert under_fgsm(str(bits), deepened(digits[0][:50], bits)) == plain


def test_a_changed_depth_is_new_data_and_earlier_runs_keep_theirs(command, digits, tmp_path):
    data = as_files(tmp_path / "digits", deepened(digits[0][:30], 12), digits[1][:30])
    path = tmp_path / "p.h5"
    stated, again = ("--bit-depth", 14), ("--data", data)
    for flags in ((*MODEL, *again), stated, (), again, (*again, "--bit-depth", 12), stated, ()):
        command.json("run", "accuracy", "--project", path, *flags)
    command.json("run", "accuracy", "--project", path, "--data", "project:1")
    with fissure.open_project(path) as project:
        assert [round(run.images.max() * 255) for run in project.runs] == [
            *(255, 64, 64, 64, 255, 64, 64, 255)
        ]
        assert len(project._project.ids("data")) == 4
        assert len([key for key in project._project.records.under("data") if "/images/" in key]) < 3
    assert "(30, at 14 bits)" in command("show", path).out


def test_a_depth_is_shown_and_one_that_cannot_be_is_refused(command, digits, digits_file, tmp_path):
    data = as_array(tmp_path / "deep", deepened(digits[0][:30], 12), digits[1][:30])
    assumed = command.json("check", *MODEL, "--data", data)["assumed"]
    assert any("bit depth of deep.npz is taken to be 12 (inferred" in text for text in assumed)
    told = command.refused("check", *MODEL, "--data", data, "--bit-depth", 10)
    assert "ends at 1,023" in told and "4,095" in told and "12 or more" in told
    assert "no 16-bit" in command.refused("check", *MODEL, "--data", digits_file, "--bit-depth", 12)
    assert "--bit-depth" in command.refused("check", *MODEL, "--data", data, "--bit-depth", 24)
    for bits in (10, 17, 12.5, "12"):
        with pytest.raises(UserError, match="bit depth"):
            fissure.load_data(data, bit_depth=bits)


@pytest.mark.parametrize("together", [True, False])
def test_dark_evaluation_images_take_the_depth_of_the_training_images(digits, tmp_path, together):
    images, labels = digits
    dark = as_array(tmp_path / "dark", deepened(images[:30] // 5, 12), labels[:30])
    train = as_array(tmp_path / "train", deepened(images[30:60], 12), labels[30:60])
    project, inputs = demo_project(dark, train_data=train if together else None)
    if not together:
        alone, inputs = inputs, changed(project, train_data=train)
        assert seen(project, alone).max() > 200
    assert (seen(project, inputs) == images[:30] // 5).all()
    assert (seen(project, inputs, "train_data") == images[30:60]).all()


def test_the_parts_of_a_split_share_a_depth_and_keep_their_rows(digits, tmp_path):
    data = as_array(tmp_path / "d", deepened(digits[0][:60], 12), digits[1][:60])
    project, _ = demo_project(data)
    first = changed(project, split=0.5)
    second = changed(project, bit_depth=14)
    for part in ("data", "train_data"):
        assert np.abs(seen(project, second, part) - seen(project, first, part) / 4).max() < 1
    assert changed(project, split=0.5) == changed(project, data=data, split=0.5) == second


def test_a_dark_photo_is_read_as_the_project_s_images_are(digits, tmp_path):
    project, inputs = demo_project(as_array(tmp_path / "d", deepened(digits[0], 12), digits[1]))
    write(tmp_path, {"photo.png": encoded(deepened(digits[0][0] // 5, 12))})
    run = runner.start(project, "ask", {"photo": tmp_path / "photo.png"}, inputs)
    photo = kept_subject(Job(project, project.run_info(run), CPU))
    assert (np.rint(255 * photo.pixels[0]) == digits[0][0] // 5).all()


def test_files_that_an_earlier_release_stored_are_read_anew_when_given_again(digits, tmp_path):
    folder = as_files(tmp_path, deepened(digits[0][:30], 14), digits[1][:30])
    found, project = read(folder), Project()
    old = finish(project.add_data(found.with_depth(None)))
    inputs = changed(project, model=resources.DEMO_MODEL, data=folder)
    assert seen(project, inputs).max() == 255
    assert seen(project, replace(inputs, data=old)).max() == 64
    assert first_inputs(project).data == inputs.data


def test_an_audit_names_an_inferred_depth_and_does_not_pass_on_a_weak_one():
    def audited(images, **depth):
        data = fissure.load_data(deepened(images, 12), labels, **depth)
        lines = {"min_clean_accuracy": 0.7, "min_robust_accuracy": 0.5}
        run = fissure.run(
            "audit", subjects.model(), data, epsilon="1/255", further_checks=False, **lines
        )
        return run.summary, str(run._project.result(run.id).blocks[0])

    labels = np.arange(80) % 2
    noise = np.random.default_rng(0).integers(-50, 50, (80, 4, 4))
    dim = 100 + noise + 40 * (2 * labels - 1)[:, None, None] * subjects.PATTERN
    summary, told = audited(dim)
    assert (summary["verdict"], list(summary["doubts"])) == ("inconclusive", ["bit_depth"])
    assert "--bit-depth" in told
    assert audited(dim, bit_depth=12)[0]["verdict"] == "pass"
    summary, told = audited(dim + 255 - dim.max())
    assert summary["verdict"] == "pass" and "is taken to be 12 (inferred" in told


def test_preprocessing_that_was_guessed_at_a_wrong_depth_is_guessed_again(digits, tmp_path):
    data = as_array(tmp_path / "d", deepened(digits[0][:60], 12), digits[1][:60])

    def guess(*depths):
        project = Project()
        inputs = changed(project, model=resources.DEMO_MODEL, data=data, bit_depth=depths[0])
        for bits in depths[1:]:
            inputs = changed(project, bit_depth=bits)
        return project.model_info(inputs.model).preprocessing

    assert guess(16, 12) == guess(12) != guess(16)
