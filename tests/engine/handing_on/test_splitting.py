import numpy as np
import pytest

import fissure
from fissure import resources
from fissure.engine.data.arrays import from_arrays
from fissure.engine.data.splitting import split
from fissure.engine.progress import finish
from fissure.engine.project.setup import Request, first_inputs, set_up
from tests.support import CPU, demo_project


def test_every_image_goes_to_one_part_and_each_class_is_split_alike():
    labels = np.repeat([0, 1, 2], [100, 20, 1])
    images = np.arange(121, dtype=np.uint8).reshape(-1, 1, 1).repeat(8, 1).repeat(8, 2)
    parts = split(from_arrays("all", images, labels, "evaluation"), 0.7)
    assert [np.bincount(part.labels).tolist() for part in parts] == [[30, 6, 1], [70, 14]]
    numbers = [part.raw.read(np.arange(part.info.count))[:, 0, 0, 0] for part in parts]
    assert sorted(np.concatenate(numbers)) == list(range(121))
    assert all((labels[n] == part.labels).all() for n, part in zip(numbers, parts, strict=True))


def test_later_commands_never_score_on_the_training_part(command, digits_file, tmp_path):
    start = ("run", "accuracy", "--project", tmp_path / "p.h5")
    whole = command.json(*start, "--model", resources.DEMO_MODEL, "--data", digits_file)
    assert "--split" in command.refused(*start, "--seeds", "training")
    kept = command.json(*start, "--split", "75%")["summary"]["images"]
    assert whole["summary"]["images"] == 400 and 95 <= kept <= 105
    assert command.json(*start)["summary"]["images"] == kept
    assert command.json(*start, "--split", "0.75")["summary"]["images"] == kept
    assert command.json(*start, "--seeds", "training")["summary"]["images"] == 400 - kept
    assert "overlap" in command.refused(*start, "--split", "0.5")
    assert "training images" in command.refused(
        *start, "--data", digits_file, "--seeds", "training"
    )


def test_a_split_holds_though_the_project_had_training_images(digits, digits_file):
    earlier = from_arrays("earlier", digits[0][:20], digits[1][:20], "training")
    project, inputs = demo_project(digits_file, train_data=earlier)
    parts = finish(set_up(project, Request(split=0.5), inputs, CPU))
    assert first_inputs(project) == parts != inputs


def test_a_share_must_leave_both_parts(digits_file):
    with pytest.raises(fissure.UserError, match="empty"):
        fissure.run("accuracy", resources.DEMO_MODEL, digits_file, split=1)
