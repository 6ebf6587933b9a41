import base64
import io
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image, ImageOps
from torch import nn

import fissure
from fissure.engine.app.export.report import write_report
from fissure.engine.app.export.report_examples import ShownImages
from fissure.engine.app.setup.request import Request, set_up
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.core.records import Record, read_meta
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.methods.ask.records import kept_image
from fissure.engine.methods.ask.state import Answer, Identity, Neighbour, Turn
from fissure.engine.models.classifier import Classifier
from fissure.engine.project.project import Project
from fissure.engine.results.blocks import Gist, NextStep, Picture, Pictures
from tests import private_photos
from tests.support import CPU, demo_network, demo_project, plain

SIDE = 8


def asked(project, inputs, method="ask", **settings):
    run = runner.start(project, method, settings, inputs)
    return run, finish(runner.execute(project, run, CPU))


def only_tried(project, inputs, **settings):
    """A run that is stopped once it has its try, and before the questions."""
    run = runner.start(project, "ask", settings, inputs)
    with closing(runner.execute(project, run, CPU, refresh_gap=0)) as work:
        next(step for step in work if step.refreshed)
    return run, project.result(run)


def pixels_of(project, run, name="try"):
    return kept_image(Job(project, project.run_info(run), CPU), name)


def answer_for(pixels):
    return str(int(demo_network()(torch.from_numpy(pixels[None])).argmax()))


@pytest.fixture(scope="module")
def demo(digits):
    images, labels = digits
    data = from_arrays("digits", images[:300], labels[:300], "evaluation")
    return demo_project(
        data, train_data=from_arrays("more", images[300:], labels[300:], "training")
    )


def linear_project(path=None):
    """Two classes of colour images, whose pixels are far from black and white."""
    random = torch.Generator().manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE * SIDE, 2)).requires_grad_(False)
    network[1].weight.copy_(torch.randn(2, 3 * SIDE * SIDE, generator=random))
    network[1].bias.copy_(-0.5 * network[1].weight.sum(1))
    images = torch.randint(64, 192, (30, 3, SIDE, SIDE), generator=random, dtype=torch.uint8)
    labels = network(images / 255).argmax(1).numpy()
    data = from_arrays("random", images.permute(0, 2, 3, 1).numpy(), labels, "evaluation")
    project, model = Project.open(path) if path else Project(), plain(network)
    request = Request(model._file, data, options=model._options)
    return project, finish(set_up(project, request, Inputs(), CPU)), network, images / 255


def test_the_smallest_change_is_the_exact_one_of_a_linear_model():
    project, inputs, network, images = linear_project()
    slope = (network[1].weight[0] - network[1].weight[1]).abs().sum()
    exact = [math.ceil(255 * abs(one - other) / slope) for one, other in network(images[:5])]
    found = [asked(project, inputs, image=row)[1].summary["smallest_change"] for row in range(5)]
    assert [round(255 * size) for size in found] == exact and len(set(exact)) > 2


def test_each_change_is_the_one_that_is_named():
    project, inputs, _, images = linear_project()

    def tried(**settings):
        return pixels_of(project, only_tried(project, inputs, image=3, **settings)[0])

    image = images[3].numpy()
    assert np.array_equal(tried(), image)
    assert np.allclose(tried(rotation=90), np.rot90(image, -1, (1, 2)), atol=1e-6)
    assert np.allclose(tried(light=1.5) ** 2.2, 1.5 * image**2.2, atol=0.01)
    assert np.mean(tried(light=0.25) ** 2.2) == pytest.approx(0.25 * np.mean(image**2.2), rel=0.05)
    assert np.std(tried(noise=0.05) - image) == pytest.approx(0.05, rel=0.2)
    assert tried(blur=2).std() < image.std() / 3
    covered = tried(cover="0.5,0,1,0.25")
    assert np.ptp(covered[:, :2, 4:], axis=(1, 2)).max() == 0
    assert np.array_equal(covered[:, 2:], image[:, 2:])
    assert np.array_equal(covered[:, :, :4], image[:, :, :4])


def test_a_severity_is_recorded_only_with_a_damage(demo):
    for settings, severity in (({"blur": 1}, None), ({"kinds": "jpeg"}, 3)):
        run, _ = only_tried(*demo, image=8, **settings)
        assert demo[0].run_info(run).params["severity"] == severity


def test_what_is_said_to_turn_the_answer_does_and_one_step_less_does_not(demo):
    project, inputs = demo
    _, result = asked(project, inputs, image=8)
    found = result.summary
    kind, severity = max(found["conditions"].items(), key=lambda pair: pair[1] or 0)
    levels = round(255 * found["smallest_change"])
    for settings, turns in (
        ({"kinds": kind, "severity": severity}, True),
        ({"kinds": kind, "severity": severity - 1}, False),
        ({"epsilon": levels / 255}, True),
        ({"epsilon": (levels - 1) / 255}, False),
    ):
        run, tried = only_tried(project, inputs, image=8, **settings)
        answer = answer_for(pixels_of(project, run))
        assert tried.summary["try_prediction"] == answer
        assert (answer != found["prediction"]) == turns
        assert ("turns from" in tried.blocks[0].text) == turns
    assert isinstance(result.blocks[0], Gist) and isinstance(result.blocks[1], NextStep)
    assert kind in result.blocks[1].settings["kinds"]


def test_a_photo_finds_itself_among_the_known_images_and_a_known_one_does_not(
    demo, digits, tmp_path
):
    project, inputs = demo
    Image.fromarray(digits[0][305]).save(photo := tmp_path / "one.png")
    first = asked(project, inputs, photo=str(photo))[1].summary["similar"][0]
    assert (first["image"], first["training"]) == (5, True) and first["similarity"] > 0.999
    others = asked(project, inputs, image=0)[1].summary["similar"]
    rows = [one["image"] + 300 * one["training"] for one in others]
    assert 0 not in rows and set(digits[1][rows]) == {digits[1][0]}


def test_a_finished_detector_takes_the_place_of_the_quick_check(digits):
    project, inputs = demo_project(from_arrays("digits", *digits, "evaluation"))
    quick = asked(project, inputs, image=0)[1].summary["detector"]
    assert quick["run"] is None and 1 / 41 <= quick["false_alarms"] <= 0.05
    few = replace(inputs, limit=8)
    run, tested = asked(project, few, "feature-squeezing", attacks="fgsm", knowing_images=0)
    [attacks] = [one for one in project.sets_of(run) if one.key.endswith("set-1")]
    stored, before = project.stage_images(attacks), project.records.under(f"runs/{run}")
    for row in (stored["flagged"].argmax(), stored["flagged"].argmin()):
        one = replace(inputs, sets=(replace(attacks, rows=(int(row),)),))
        found = asked(project, one)[1].summary["detector"]
        assert (found["run"], found["flagged"]) == (run, stored["flagged"][row])
        assert found["false_alarms"] == tested.summary["false_alarm_rate"]
    assert stored["flagged"].any() and project.records.under(f"runs/{run}") == before


def test_a_model_without_gradients_or_layers_says_what_cannot_be_asked():
    project, inputs, *_ = linear_project()
    model = project.load_model(inputs.model)
    blind = project.add_model(Classifier(model.network, replace(model.info, capabilities=())))
    found = asked(project, replace(inputs, model=blind), image=0)[1].summary
    assert list(found["unanswered"]) == ["similar"] and "layers" in found["unanswered"]["similar"]
    assert found["smallest_change"] >= asked(project, inputs, image=0)[1].summary["smallest_change"]


def test_a_kept_photo_is_upright_private_and_no_evaluation_image(tmp_path):
    (folder := tmp_path / "Zq7Private").mkdir()
    content = private_photos.jpeg(Image.fromarray(private_photos.pixels()), orientation=6)
    (photo := folder / "holiday.jpg").write_bytes(content)
    project, inputs, *_ = linear_project(tmp_path / "p.h5")
    run = runner.start(project, "ask", {"photo": str(photo), "blur": 1}, inputs)
    photo.unlink()  # the run holds what it needs
    result = finish(runner.execute(project, run, CPU))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    expected = np.asarray(upright.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    assert np.array_equal(
        np.rint(255 * pixels_of(project, run, "subject")), expected.transpose(2, 0, 1)
    )
    assert project.ids("data") == [inputs.data] and not result.sets
    for name in ("report.html", "report.pdf"):
        finish(write_report(project, [run], tmp_path / name))
    finish(project.save())
    project.file.close()
    for name in ("p.h5", "report.html", "report.pdf"):
        assert not private_photos.holds((tmp_path / name).read_bytes())
    assert "holiday.jpg" in (tmp_path / "report.html").read_text("utf-8")
    with fissure.open_project(tmp_path / "p.h5") as reopened:
        blocks = reopened._project.result(run).blocks
    shown = next(block for block in blocks if isinstance(block, Pictures)).pictures[0].thumbnail
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(shown))), expected)


def test_a_report_draws_a_grey_image_as_it_is(demo, digits):
    project, inputs = demo
    _, result = only_tried(project, inputs, image=2)
    block = next(block for block in result.blocks if isinstance(block, Pictures))
    drawn = Image.open(io.BytesIO(ShownImages(project, ()).plate(block).pictures[0].content))
    assert np.array_equal(drawn.resize((28, 28), Image.Resampling.NEAREST), digits[0][2])


def test_a_thumbnail_is_not_taken_for_a_path(tmp_path):
    project, thumbnail = Project.open(tmp_path / "p.h5"), base64.b64decode("/home/anna/photo")
    picture = Picture("Label", "Detail", (), (), thumbnail=thumbnail)
    turn = Turn("blur", 1, Answer((0,), (1.0,)), thumbnail)
    neighbour = Neighbour(Identity("a.jpg"), False, 1.0, thumbnail)
    for stored in (picture, turn, neighbour):
        project.records.commit({"shared/one": Record(stored)})
        assert read_meta(project.records, "shared/one", type(stored)) == stored
    project.file.close()


@pytest.mark.parametrize(
    "settings",
    [
        {"cover": "0.6,0,0.5,1"},
        {"cover": "left"},
        {"image": 10_000},
        {"photo": "missing.jpg"},
        {"photo": __file__},
        {"photo": "a.jpg", "image": 1},
        {"epsilon": 0.001},
        {"kinds": "colour-cast"},
    ],
)
def test_bad_input_is_refused_before_a_run_is_recorded(demo, settings):
    project, inputs = demo
    before = project.ids("runs")
    with pytest.raises(UserError):
        runner.start(project, "ask", settings, inputs)
    assert project.ids("runs") == before
