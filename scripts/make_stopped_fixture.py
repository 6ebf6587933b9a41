"""Saves a small project of runs that are stopped midway, which all later releases must finish.

Usage: python -m scripts.make_stopped_fixture NUMBER. Run it on the code that is to be released,
with a new number, if that code keeps a new kind of checkpoint.
"""

import json
import lzma
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from fissure import resources
from fissure.engine.app.setup.request import Request
from fissure.engine.app.window.editing import set_label
from fissure.engine.catalogue import method_named
from fissure.engine.core.progress import finish
from fissure.engine.core.records import Record
from fissure.engine.data.readers.arrays.images import from_arrays
from fissure.engine.importers.pytorch.user_code.reader import from_module
from fissure.engine.jobs import runner
from fissure.engine.jobs.method import Takes
from fissure.engine.jobs.review_marks import set_mark
from fissure.engine.jobs.run_info import Inputs, Label, SetRef, run_key
from fissure.engine.models.info import ModelOptions
from fissure.engine.project.project import Project
from tests.every_method import METHODS, small_settings
from tests.formats.contents import FOLDER
from tests.formats.stopped import PROJECT, expectations_of, outcome, stored_by
from tests.formats.watching import read_in_describing, watched
from tests.support import CPU, demo_project

_SIDE, _IMAGES, _LIMIT, _SHARD = 16, 60, 8, 4
_EPSILON = 0.05  # at which some images stand and some fall

Stored = dict[str, Any]  # the JSON of a run's records by `stored_by`, and of the new shared ones
Moment = Callable[[Stored], bool]


def has(pattern: str, count: int = 1) -> Moment:
    return lambda stored: sum(fnmatchcase(name, pattern) for name in stored) >= count


def reaches(name: str, key: str, least: int) -> Moment:
    return lambda stored: name in stored and stored[name][key] >= least


def shard(stage: str) -> Moment:
    return has(f"stages/{stage}/shards/*")


def trains(name: str = "history", steps: int = 3) -> Moment:
    return reaches(f"kept/{name}", "steps", steps)


@dataclass(frozen=True)
class Stop:
    method: str
    place: str
    moment: Moment
    settings: dict[str, object] = field(default_factory=dict)
    inputs: Callable[[Inputs], Inputs] = lambda inputs: inputs
    killed: bool = False  # and so had no chance to store anything more

    @property
    def name(self) -> str:
        return f"{self.method}, {self.place}"


def _one_image(inputs: Inputs) -> Inputs:
    return replace(inputs, sets=(SetRef(inputs.sets[0].key, (0,)),))


def _no_sets(inputs: Inputs) -> Inputs:
    return replace(inputs, sets=())


_ATTACKS = "worst-case pgd apgd fmn autoattack bim fgsm deepfool cw fab jsma square patch".split()
_FUZZERS = "fol-fuzz deephunter tensorfuzz deepxplore dlfuzz adapt".split()
_TWO_EPOCHS: dict[str, object] = {"epochs": 2, "batch_size": 30}
_SCHOOLING: dict[str, object] = {"rounds": 3, "held_out": 8}
_HARDEN: dict[str, object] = {"minutes": 60, "epochs": 3}  # it ends by its epochs, not its clock
_ROBOT: dict[str, object] = {"rounds": 2, "requirement": 1, "accuracy_loss": 1, "seed_images": 12}
_ROBOT |= {"generator": "fgsm", "batch_size": 30, "share": "50%"}
_FUZZING: dict[str, object] = {"steps": 12, "epsilon": 0.3, "findings_per_seed": 2}
_PLAN: dict[str, object] = {"file": "tests/formats/stopped_plan.toml"}  # stored, so not absolute
_MATRIX: dict[str, object] = {"defences": "feature-squeezing,input-transformation", "images": 8}

STOPS = [
    Stop("accuracy", "between shards", shard("predictions")),
    *(Stop(name, "between shards", shard("attack")) for name in _ATTACKS),
    Stop("substitute", "between rounds", reaches("kept/imitator", "rounds", 2), _SCHOOLING),
    Stop("corruptions", "past the kept images", shard("scored"), {"keep": 1}),
    Stop("uncertainty", "between shards", shard("set-1"), {"rate": None}),
    Stop("kuk", "between seeds", has("kept/cases")),
    Stop("kuk-gradient", "between seeds", has("kept/cases")),
    *(
        Stop(name, "in a group", reaches("kept/checkpoint", "steps", 1), _FUZZING)
        for name in _FUZZERS
    ),
    Stop("compare-generators", "in a generator", has("fol-fuzz/kept/checkpoint")),
    Stop("compare-generators", "in measuring", shard("fgsm-judged"), {"epsilon": 0.3}),
    Stop("coverage", "between sets", has("kept/unchanged")),
    Stop("prioritise", "by VRO", shard("vro"), {"by": "vro"}),
    Stop("prioritise", "by surprise", shard("surprise"), {"by": "surprise"}),
    Stop("prioritise", "by coverage", shard("coverage"), {"by": "coverage"}),
    Stop("prioritise-evaluation", "after the patches", shard("answers")),
    Stop("select", "in measuring", shard("pool-0")),
    Stop("mutants", "between rounds", has("shared/mutants-*"), {"count": 12}),
    Stop("mutation-detect", "in its pool", has("shared/mutants-*"), {"count": 12}),
    Stop("mutation-detect", "between shards", shard("set-1")),
    Stop("mutation-detect", "on one image", has("kept/walk"), inputs=_one_image),
    Stop("feature-squeezing", "in its own attacks", has("kept/child-*", 2), inputs=_no_sets),
    Stop("binary-classifier", "in its examples", has("kept/child-binary-*")),
    Stop("binary-classifier", "in the knowing attack", shard("knowing-attack")),
    Stop("combined-detect", "between shards", shard("set-1")),
    Stop("defence-matrix", "in a column", shard("column-2"), _MATRIX),
    Stop("defence-matrix", "in a knowing attack", shard("attack-feature-squeezing"), _MATRIX),
    Stop("audit", "before the map", has("kept/child-map")),
    Stop("audit", "in its last part", has("kept/child-corruptions")),
    Stop("harden", "in the race", has("kept/history-trial1"), _HARDEN),
    Stop("harden", "in training", trains(steps=2), _HARDEN),
    Stop("harden", "in its audit", has("audit/kept/child-attack"), _HARDEN),
    Stop("train", "in training", trains(), _TWO_EPOCHS),
    Stop("adversarial-training", "in training", trains(), _TWO_EPOCHS),
    Stop("retrain", "in training", trains(), _TWO_EPOCHS),
    Stop("retrain-groups", "in a later group", trains("history-group1"), _TWO_EPOCHS),
    Stop("robot", "in its second round", trains("history-2-be-st-0.5", 2), _ROBOT),
    Stop(
        "distillation", "in the student", trains("history-distillation-student", 1), {"epochs": 3}
    ),
    Stop("label-smoothing", "in training", trains("history-label-smoothing", 1), {"epochs": 3}),
    Stop("input-transformation", "in its proof", has("kept/child-*", 4)),
    Stop("pixel-deflection", "in its proof", has("kept/child-*", 4)),
    Stop("compare", "in its proof", has("kept/child-*", 6)),
    Stop("compare-versions", "between its audits", has("kept/child-new")),
    Stop("ask", "between questions", has("kept/try")),
    Stop("plan", "in a later step", reaches("3/kept/history", "steps", 1), _PLAN),
    Stop("reproduce", "in a step", has("0/kept/child-patch")),
    Stop("pgd", "killed", shard("attack"), killed=True),
]


def small_digits(source: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Small and tinted: a substitute and a LeNet-5 have far fewer weights for such images."""
    with np.load(source) as file:
        grey, labels = torch.tensor(file["images"][:, None]).float(), torch.tensor(file["labels"])
    small = nn.functional.interpolate(grey, _SIDE, mode="area")
    return (small * torch.tensor([1, 0.8, 0.6]).view(3, 1, 1)).round().byte(), labels.long()


def small_network(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 10)),
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for rows in torch.randint(len(images), (1500, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows] / 255), labels[rows]).backward()
        optimiser.step()
    return network.eval()


class Workshop:
    """A project with whatever any method takes, and with a mark, a label and a duplicate."""

    def __init__(self, path: Path) -> None:
        test, training = small_digits(resources.DEMO_TEST), small_digits(resources.DEMO_TRAIN)
        options = ModelOptions(scale=1, mean=(0, 0, 0), std=(1, 1, 1), channels="rgb")
        subject = Request(from_module(small_network(*training), options), options=options)
        for trained_on, tested_on in zip(training, test, strict=True):
            trained_on[_IMAGES - 1] = tested_on[0]
        data, train_data = (
            from_arrays(purpose, images[:_IMAGES].numpy(), labels[:_IMAGES].numpy(), purpose)
            for (images, labels), purpose in ((test, "evaluation"), (training, "training"))
        )
        self.project, self.inputs = demo_project(
            data, path, train_data=train_data, limit=_LIMIT, subject=subject
        )
        self.cases = {}
        for role in ("evaluation", "training"):
            run = self._finished("fgsm", {"epsilon": 0.15}, replace(self.inputs, seeds=role))
            self.cases[role] = (ref,) = self.project.sets_of(run)
            set_mark(self.project, ref.key, 1, self.project.stage_images(ref), "changed")
        self.second = self.project.model_of_run(
            self._finished("retrain", self.settings("retrain"), self.inputs_for("retrain"))
        )
        set_label(self.project, run_key(run), Label("Cases", "For retraining."))
        # Two endings that leave records of their own: a pool that fails, and time that runs out.
        self._finished("mutants", {"count": 4, "rate": 0.9}, self.inputs)
        self._finished("audit", {"preset": "quick", "time_budget": 60}, self.inputs, spent=60)

    def _finished(
        self, method: str, settings: dict[str, object], inputs: Inputs, spent: float = 0
    ) -> str:
        run = runner.start(self.project, method, settings, inputs)
        info = replace(self.project.run_info(run), seconds=spent)
        self.project.records.commit({run_key(run, "info"): Record(info)})
        finish(runner.execute(self.project, run, CPU))
        return run

    def settings(self, method: str) -> dict[str, object]:
        settings = small_settings(method)
        own = {"epsilon": _EPSILON, "attacked": _LIMIT}
        return settings | {key: value for key, value in own.items() if key in settings}

    def inputs_for(self, method: str) -> Inputs:
        takes = method_named(method).takes
        role = "training" if Takes.TRAINING in takes else "evaluation"
        makes_its_own = method in ("robot", "retrain-groups", "compare-generators")
        sets = self.cases[role] if Takes.SETS in takes and not makes_its_own else ()
        others = (self.second,) if Takes.SECOND_MODEL in takes else ()
        return replace(self.inputs, sets=sets, others=others)

    def start(self, project: Project, stop: Stop) -> str:
        """Each run has a seed of its own, or a later one would fill an earlier one's pool."""
        settings = self.settings(stop.method) | stop.settings
        inputs = stop.inputs(self.inputs_for(stop.method))
        seed = STOPS.index(stop)
        return runner.start(project, stop.method, settings, inputs, seed, largest_shard=_SHARD)

    def unbroken(self, stop: Stop) -> dict[str, Any]:
        view = watched(self.project)
        finish(runner.execute(view, run := self.start(view, stop), CPU))
        return outcome(view, run)

    def stop(self, stop: Stop, copy: Path) -> tuple[str, set[str]]:
        """Gives the run, and the shared records that it made. `copy` gets a killed project."""
        project, records = self.project, self.project.records
        run, earlier = self.start(project, stop), set(records.under("shared"))
        work = runner.execute(project, run, CPU, refresh_gap=float("inf"))
        for _ in work:
            shared = set(records.under("shared")) - earlier
            keys = stored_by(project, run) | {key: key for key in shared}
            if stop.moment({name: json.loads(records.json(key)) for name, key in keys.items()}):
                if stop.killed:
                    shutil.copytree(project.file.path.parent, copy)
                work.close()
                return run, shared
        raise RuntimeError(f"{stop.name}: the moment never came. It stored {sorted(keys)}.")


def reads_of(project: Project, run: str, shared: set[str]) -> list[str]:
    """What resuming reads. Of the shared records, only the run's own work counts."""
    view = watched(project)
    finish(runner.execute(view, run, CPU))
    added = {key for branch in ("runs", "shared") for key in view.records.under(branch)}
    added = {key for key in added if key not in project.records and not key.endswith("/result")}
    if not added and not any("/kept/checkpoint" in key for key, _ in view.records.rewritten):
        raise RuntimeError(f"Run {run} had no work left.")
    return sorted(k for k in view.records.read if k in shared or not k.startswith("shared/"))


def _pack(folder: Path, archive: Path) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as packed:
        for name in (PROJECT, f"{PROJECT}.pending"):
            packed.add(folder / name, name, filter=anonymous)


def make(folder: Path, archive: Path) -> None:
    assert {stop.method for stop in STOPS} == set(METHODS) and STOPS[-1].killed
    (folder / "open").mkdir()
    workshop, cases, shared = Workshop(folder / "open" / PROJECT), {}, {}
    for stop in STOPS:
        print(stop.name)
        if stop.killed:  # so that only its records are left in pieces
            finish(workshop.project.file.save())
        unbroken = workshop.unbroken(stop)
        run, shared[stop.name] = workshop.stop(stop, folder / "killed")
        cases[stop.name] = {"run": run, "unbroken": unbroken}
    workshop.project.file.close()
    project = Project.open(folder / "killed" / PROJECT, read_only=True)
    for name, case in cases.items():
        case["reads"] = reads_of(project, case["run"], shared[name])
    finished = {
        run.id: read_in_describing(project, run.id)
        for run in project.runs()
        if run.complete and not run.parent
    }
    project.file.close()
    _pack(folder / "killed", archive)
    expected = {"stopped": cases, "finished": finished}
    expectations_of(archive).write_text(json.dumps(expected) + "\n", "utf-8")


if __name__ == "__main__":
    target = FOLDER / f"stopped-{int(sys.argv[1])}.tar.xz"
    if target.exists():
        sys.exit(f"{target.name} exists, and a released one is never made again.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch), target)
