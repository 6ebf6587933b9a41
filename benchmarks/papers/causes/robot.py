"""Why RobOT's figures differ from ours, on the demo's LeNet-5."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmarks.mutation import CACHE, MNIST, Bench
from benchmarks.papers.causes.kuk import CLIP
from fissure.engine.jobs.run_info import SetRef
from fissure.engine.methods.selection.select.strategies import choose

EPSILON, POOL, TESTED, SHARE = 0.3, 60_000, 2000, 0.1
PGD = {"steps": 10, "step_size": EPSILON / 6, "retire": False}
RETRAINING = {"schedule": "paper", "epochs": 10, "keep": "last", "training_images": POOL}
HIGHEST_LOSS = -np.log(CLIP)
CHOICES = (("BE-ST", False), ("BE-ST", True), ("KM-ST", False), ("KM-ST", True), ("random", False))
FUZZED, TRIES = 5200, (6000, 12_000, 24_000)  # Table V's budgets
PAPERS_STEPS = {"step_rule": "raw"}
CODES_STEPS = {**PAPERS_STEPS, "top_classes": 1, "steps_per_entry": 2, "flat_fol": 0}
FUZZERS: dict[str, dict[str, Any]] = {
    "The paper's steps and count": {**PAPERS_STEPS},
    "The paper's steps, the code's count": {**PAPERS_STEPS, "counted": "code"},
    "The code's steps and count": {**CODES_STEPS, "counted": "code"},
}


def _with(bench: Bench, **inputs: Any) -> Bench:
    other = copy.copy(bench)
    other.inputs = replace(bench.inputs, **inputs)
    return other


class _Attacks:
    """FGSM's and PGD's attempts, with the loss and both kinds of FOL of each."""

    def __init__(self, bench: Bench, limit: int, **inputs: Any) -> None:
        attacker = _with(bench, **inputs)
        runs = (
            attacker.run(method, limit=limit, epsilon=EPSILON, quantize=False, **settings)
            for method, settings in (("fgsm", {}), ("pgd", PGD))
        )
        self.refs = tuple(bench.project.sets_of(run)[0] for run in runs)
        key = f"runs/{bench.run('select', self.refs, count=1)}/stages/pool"
        sets = [bench.project.stage_images(SetRef(f"{key}-{number}")) for number in (0, 1)]
        self.sizes = [len(images) for images in sets]
        self.loss, self.fol, self.fooled, self.kind = (
            np.concatenate([images[column] for images in sets])
            for column in ("zol", "fol", "new_error", "fol_kind")
        )
        self.clipped = np.where(self.loss > HIGHEST_LOSS, 0, self.fol)

    def sets(self, rows: np.ndarray) -> tuple[SetRef, ...]:
        parts = rows[rows < self.sizes[0]], rows[rows >= self.sizes[0]] - self.sizes[0]
        pairs = zip(self.refs, parts, strict=True)
        return tuple(SetRef(ref.key, tuple(np.sort(part).tolist())) for ref, part in pairs)

    def chosen(self, strategy: str, fol: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(self.fooled)
        columns = {"fol": fol[rows], "fol_kind": self.kind[rows]}
        count = round(SHARE * len(rows))
        return rows[choose(strategy, columns, count, 4, np.random.default_rng(0))]

    def withstood_by(self, bench: Bench) -> float:
        sets = self.sets(np.flatnonzero(self.fooled))
        results = [bench.project.result(bench.run("accuracy", (ref,))) for ref in sets]
        rates = [result.summary["accuracy"] for result in results]
        return float(np.average(rates, weights=[len(ref.rows or ()) for ref in sets]))

    def spread(self) -> list[str]:
        return [
            f"{self.fol[self.fooled].mean():.1f}",
            f"{self.clipped[self.fooled].mean():.1f}",
            f"{(self.clipped[self.fooled] == 0).mean():.0%}",
        ]


def _bench(name: str) -> Bench:
    return Bench(CACHE / f"causes-{name}.h5", dataclasses.replace(MNIST, train_data=MNIST.data))


def _retrained(bench: Bench, cases: tuple[SetRef, ...]) -> Bench:
    settings = RETRAINING | {"epsilon": EPSILON, "effort": "quick", "attacked": 10}
    run = bench.run("retrain", cases, 10, quantize=False, **settings)
    return _with(bench, model=bench.project.model_of_run(run))


def clipping() -> Iterator[list[str]]:
    """Chooses cases with our loss or the authors', retrains, and measures FOL either way."""
    bench = _bench("robot")
    # A bench that is opened again takes its first run's inputs, so the plain ones go first.
    tests, pool = _Attacks(bench, TESTED), _Attacks(bench, POOL, seeds="training")
    yield ["Model", "Loss of its cases", "Transfer", "Mean FOL", "Clipped", "Clipped to 0"]
    yield ["Original", "–", "0%", *tests.spread()]
    for strategy, clipped in CHOICES:
        name = strategy + " by clipped FOL" * clipped
        rows = pool.chosen(strategy, pool.clipped if clipped else pool.fol)
        retrained = _retrained(bench, pool.sets(rows))
        transfer = tests.withstood_by(retrained)
        loss = f"{np.median(pool.loss[rows]):.1f}"
        yield [name, loss, f"{transfer:.1%}", *_Attacks(retrained, TESTED).spread()]


def fuzzing() -> Iterator[list[str]]:
    """FOL-Fuzz's cases within each of Table V's budgets."""
    bench = _with(_bench("fol-fuzz"), seeds="training")
    yield ["FOL-Fuzz", *(f"Cases in {tries:,} tries" for tries in TRIES), "Seeds"]
    for name, settings in FUZZERS.items():
        run = bench.run(
            "fol-fuzz", limit=FUZZED, findings_per_seed=10_000, quantize=False, **settings
        )
        assert bench.project.result(run).summary["tried"] >= TRIES[-1]
        cases = bench.project.stage_images(bench.project.sets_of(run)[0])
        early = [cases.source[cases["found_after"] <= tries] for tries in TRIES]
        yield [name, *(f"{len(one):,}" for one in early), f"{len(np.unique(early[-1])):,}"]
