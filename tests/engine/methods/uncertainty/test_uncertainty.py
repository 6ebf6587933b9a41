import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import fissure
from fissure import resources
from fissure.engine.core.progress import finish
from fissure.engine.data.imageset import ImageSet
from fissure.engine.importers.pytorch.tracing.trace import capture
from fissure.engine.methods.uncertainty.insert_dropout import dropout_sites, has_own_dropout
from fissure.engine.methods.uncertainty.mc_dropout import DropoutConfig, DropoutSampler
from fissure.engine.methods.uncertainty.metrics import DropoutTally, patterns, pcs
from fissure.engine.methods.uncertainty.report import opening
from fissure.engine.models.architectures import ARCHITECTURES
from fissure.engine.models.layers import Dropout
from tests.support import demo_network, demo_project, draws_for, plain


def logits_of(*probabilities):
    return torch.tensor(probabilities, dtype=torch.float64).log()


def test_pcs_of_the_worked_examples():
    vectors = [(0, 0, 0, 0, 0.95, 0.01, 0, 0, 0.01, 0.03), (0, 0, 0.18, 0, 0.81, 0, 0, 0, 0.01, 0)]
    vectors += [(1,) + (0,) * 9, (0.1,) * 10]
    assert pcs(logits_of(*vectors)) == pytest.approx([0.92, 0.63, 1, 0], abs=1e-5)


def test_dropout_metrics_of_the_worked_example():
    tally = DropoutTally(logits_of((0.5, 0.4, 0.1)))
    tally.add(logits_of((0.7, 0.2, 0.1), (0.3, 0.6, 0.1), (0.2, 0.5, 0.3))[:, None])
    tally.add(logits_of((0.1, 0.8, 0.1))[:, None])
    columns = tally.columns()
    expected = {"pcs": 0.1, "vr": 0.25, "vro": 0.75, "pe": 0.988133, "mi": 0.146020}
    assert {name: columns[name][0] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert columns["pattern"][0] == "LH"


def test_a_vro_on_a_threshold_is_neither_low_nor_high():
    found = patterns(
        np.array([0.9] * 4 + [0.1, 0.1, 0.5]), np.array([19, 20, 30, 31, 19, 31, 0]), 50
    )
    assert found.tolist() == ["HL", "middle", "middle", "HH", "LL", "LH", "middle"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_keeps_the_mean_and_is_independent_between_images(layout):
    layer = Dropout(0.3)
    layer.generator = torch.Generator().manual_seed(0)
    out = layer(torch.ones(2, 25, 41, 41).contiguous(memory_format=layout)).flatten(1)
    assert (out == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert out.mean() == pytest.approx(1, abs=0.01)
    assert abs(np.corrcoef(out)[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("name", "count", "rule"),
    [
        ("lenet5", 4, "pooling"),
        ("net1", 6, "pooling"),
        ("resnet20", 9, "block"),
        ("resnet20-padded", 9, "block"),
        ("mobilenet", 13, "block"),
        ("googlenet", 9, "block"),
    ],
)
def test_where_dropout_goes(name, count, rule):
    nodes = capture(ARCHITECTURES[name].build((3, 16, 16), 10), (3, 16, 16))
    sites, words = dropout_sites(nodes)
    assert not has_own_dropout(nodes)
    assert len(sites) == count and rule in words
    assert {nodes[site - 1].op for site in sites} <= {"ReLU", "ReLU6", "MaxPool2d", "Concat"}


def test_a_models_own_dropout_is_sampled_as_pytorch_would(digits):
    layers = list(demo_network())
    network = nn.Sequential(*layers[:9], nn.Dropout(0.8), *layers[9:])
    images, labels = digits[0][:30], digits[1][:30]
    run = fissure.run("uncertainty", plain(network), fissure.load_data(images, labels), passes=600)
    assert run.summary["dropout"]["inserted"] is False
    torch.manual_seed(0)
    with torch.no_grad():
        hidden = network[:9](torch.tensor(images)[:, None] / 255)
        answer = network.eval()[9:](hidden).argmax(1)
        votes = torch.stack([network.train()[9:](hidden).argmax(1) for _ in range(600)])
    expected = (votes != answer).float().mean(0).numpy()
    assert expected.mean() > 0.05
    assert run.columns["vro"] == pytest.approx(expected, abs=0.09)


def test_what_comes_before_the_first_dropout_runs_once(digits_file):
    project, inputs = demo_project(digits_file)
    model = project.load_model(inputs.model)
    sites, rule = dropout_sites(model.graph.nodes(), dense_only=True)
    sampler, seen = DropoutSampler(model, DropoutConfig(tuple(sites), rule, 0.5)), []
    first = next(layer for layer in sampler.model.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    columns = finish(sampler.measure(torch.rand(7, 1, 28, 28), 50, draws_for(range(7))))
    assert seen == [7] and columns["votes"].shape == (7, 50)


def test_calibrated_dropout_and_the_auroc_table(tmp_path):
    project, model = fissure.open_project(tmp_path / "p.h5"), plain(demo_network())
    near = fissure.run("deepfool", model, resources.DEMO_TEST, project=project, limit=150)
    both = fissure.run("uncertainty", inputs=[near])
    benign = fissure.run("uncertainty", project=project, limit=150).columns
    of_benign, of_attack = both.summary["sets"]
    assert of_benign["mean"]["vro"] == pytest.approx(0.31, abs=0.04)
    assert of_attack["patterns"]["LH"] > 0.7 * of_attack["images"]
    attacked = both.columns
    assert np.array_equal(both.images, near.images)
    assert (attacked["vro"] >= attacked["vr"]).all()
    fooled = attacked["success"] & (attacked["clean_prediction"] == attacked["label"])
    for name, sign in {"pcs": -1, "vro": 1, "vr": 1, "pe": 1, "mi": 1}.items():
        scores = sign * np.concatenate([attacked[name][fooled], benign[name][benign["correct"]]])
        expected = roc_auc_score(np.arange(len(scores)) < fooled.sum(), scores)
        assert of_attack["auroc"][name] == pytest.approx(expected)
        low, high = of_attack["auroc_interval"][name]
        assert low <= expected <= high
    assert of_attack["auroc"]["pcs"] > 0.98 and of_attack["auroc"]["vro"] > of_attack["auroc"]["mi"]


@pytest.mark.parametrize(
    ("unsure", "wrong", "advised"),
    [([0, 1], [0, 2], "prioritise"), ([0, 1], [2, 3], "slices"), ([0], [], "worst-case")],
)
def test_the_least_sure_are_advised_only_where_the_mistakes_are(unsure, wrong, advised):
    rows = np.arange(10)
    columns = {"pattern": np.where(np.isin(rows, unsure), "LH", "HL")}
    columns["correct"] = ~np.isin(rows, wrong)
    _, step = opening(ImageSet("All", "1", None, rows, rows % 2, rows, columns), [])
    assert step.method == advised
