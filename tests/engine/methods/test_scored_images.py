import threading
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from torch import nn

import fissure
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.methods.scored_images import MOST_FEATURES, scored
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.input_transforms.settings import BitDepthReduction
from fissure.engine.models.runtime_backed import RuntimeBacked
from fissure.engine.project import project as project_module
from fissure.engine.project.project import Project
from tests.pretend_gpu import PretendGpu
from tests.support import CPU, demo_network, demo_project, plain


def job_in(project, inputs):
    return Job(project, project.run_info(runner.start(project, "accuracy", {}, inputs)), CPU)


def job_with(network, digits):
    run = fissure.run("accuracy", plain(network), fissure.load_data(*digits), limit=1)
    return job_in(run._project, run._project.run_info(run.id).inputs)


@pytest.fixture(scope="module")
def few(digits):
    return digits[0][:60], digits[1][:60]


@pytest.fixture(scope="module")
def base(few):
    return demo_project(fissure.load_data(*few)._dataset)


@pytest.fixture
def job(base):
    return job_in(base[0].scratch(), base[1])


def watched(images):
    """The same set, and a list that fills with the positions that are decoded."""
    decoded = []

    def read(rows):
        decoded.extend(rows.tolist())
        return images.bank.read(rows)

    return replace(images, bank=replace(images.bank, read=read)), decoded


def assert_as_pytorch(found, images):
    with torch.no_grad():
        network, pixels = demo_network(), torch.from_numpy(images.images())
        assert np.allclose(found.logits, network(pixels), atol=1e-4)
        assert np.allclose(found.features, network[:-1](pixels), rtol=1e-3, atol=1e-4)


def test_each_image_is_decoded_once_in_whatever_order_it_is_asked_for(job):
    whole = job.imported(None)
    images, decoded = watched(whole)
    for rows in ([9, 3, 40], [3, 41, 9, 0], range(59, -1, -1), [5, 5]):
        rows = np.array(rows)
        assert_as_pytorch(finish(scored(job, images.take(rows))), whole.take(rows))
    assert sorted(decoded) == list(range(60))


def test_accuracy_shares_the_answers_both_ways(job, monkeypatch):
    first = finish(runner.execute(job.workspace, job.run.id, CPU))
    monkeypatch.setattr("fissure.engine.project.project.fitted", None)  # nothing can be decoded
    assert len(finish(scored(job, job.imported("evaluation"))).logits)
    again = runner.start(job.workspace, "accuracy", {}, job.inputs)
    assert finish(runner.execute(job.workspace, again, CPU)).summary == first.summary


def test_accuracy_decodes_beside_a_gpu_and_only_once(job, monkeypatch):
    threads, fitted = [], project_module.fitted

    def noting(*given, **named):
        threads.append(threading.current_thread())
        return fitted(*given, **named)

    monkeypatch.setattr(project_module, "fitted", noting)
    with PretendGpu() as gpu:
        finish(runner.execute(job.workspace, job.run.id, gpu.device))
        assert threads and threading.main_thread() not in threads
        threads.clear()
        images = job.imported("evaluation")
        found = finish(scored(Job(job.workspace, job.run, gpu.device), images))
    assert not threads and not gpu.faults
    assert_as_pytorch(found, images)


def test_an_empty_set_has_no_rows(job):
    assert finish(scored(job, job.imported(None).head(0))).logits.shape == (0, 10)


def test_two_runs_at_once_keep_each_others_answers(job):
    images = job.imported(None)
    one, other = scored(job, images.head(20)), scored(job, images.take(np.array([0, 50, 7])))
    next(one), next(other), finish(one), finish(other)
    again, decoded = watched(images.take(np.array([50, *range(20)])))
    assert_as_pytorch(finish(scored(job, again)), images.take(again.source))
    assert not decoded


def test_what_a_stopped_run_has_scored_is_in_the_file(digits_file, tmp_path):
    project, inputs = demo_project(digits_file, tmp_path / "p.h5")
    job = job_in(project, inputs)
    with closing(project.file), closing(scored(job, job.imported(None))) as work:
        next(step for step in work if step.fraction > 0.5)
    project = Project.open(tmp_path / "p.h5")
    with closing(project.file):
        job = job_in(project, inputs)
        images, decoded = watched(job.imported(None))
        assert_as_pytorch(finish(scored(job, images)), job.imported(None))
    assert decoded == list(range(job.model.batch_size, 400))


def test_changed_images_never_get_their_originals_answers(job):
    images = job.imported(None)
    finish(scored(job, images))
    bank = replace(images.bank, key="runs/9", read=lambda rows: 255 - images.bank.read(rows))
    negatives = replace(images, bank=bank)
    assert_as_pytorch(finish(scored(job, negatives)), negatives)
    assert_as_pytorch(finish(scored(job, images)), images)


def test_a_repair_has_its_own_answers(job):
    images = job.imported(None)
    bare = finish(scored(job, images))
    info = msgspec.structs.replace(job.info, repair=BitDepthReduction(1), parent=job.inputs.model)
    repaired = job.on_model(job.add_model(Classifier(job.model.network, info)))
    found = finish(scored(repaired, repaired.imported(None)))
    with torch.no_grad():
        expected = demo_network()(torch.from_numpy(images.images()).round())
    assert np.allclose(found.logits, expected, atol=1e-4)
    assert not np.allclose(found.logits, bare.logits, atol=0.1)


class Runtime:
    kind, parts = "test", None

    def __init__(self, noise):
        self.noise, self.random = noise, np.random.default_rng(0)

    def logits(self, images):
        sums = images.sum((1, 2))[:, 9:19].round()
        return sums + self.noise * self.random.random(sums.shape, np.float32)


@pytest.mark.parametrize("has_layers", [True, False])
def test_a_runtime_answers_for_a_quantised_or_opaque_model(job, has_layers):
    network = RuntimeBacked(Runtime(0), job.model.graph if has_layers else None)
    job.info = msgspec.structs.replace(job.info, capabilities=network.capabilities)
    job.model = Classifier(network, job.info)
    images = job.imported(None)
    found = finish(scored(job, images))
    assert np.array_equal(found.logits, Runtime(0).logits(images.images()))
    assert found.features.shape == (60, 84 if has_layers else 10)
    assert job.workspace.records.under("shared")


class Shaky(nn.Module):
    def forward(self, images):
        return nn.functional.dropout(images, 0.3, training=True)


def test_a_random_model_draws_afresh(job, few):
    job.info = msgspec.structs.replace(job.info, capabilities=())
    job.model = Classifier(RuntimeBacked(Runtime(1)), job.info)
    for random in (job, job_with(nn.Sequential(Shaky(), demo_network()), few)):
        first, second = (finish(scored(random, random.imported(None))) for _ in range(2))
        assert not np.allclose(first.logits, second.logits)
        assert not random.workspace.records.under("shared")


def test_wide_features_are_folded_and_keep_their_distances(few):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 4096), nn.ReLU(), nn.Linear(4096, 10))
    network[1].weight.data *= 1e6  # past what half precision holds
    job = job_with(network, few)
    images = job.imported(None)
    found = finish(scored(job, images)).features
    with torch.no_grad():
        true = network[:-1](torch.from_numpy(images.images()))
    assert found.shape == (60, MOST_FEATURES)
    assert np.abs(pdist(found) / pdist(true) - 1).max() < 0.15
