"""The `robot` method generates cases, selects some by FOL, retrains with them, and repeats.

Wang, Chen, Sun, Ma, Wang, Sun and Cheng (2021), "RobOT: Robustness-Oriented Testing for Deep
Learning Systems", arXiv:2102.05913.
"""

import dataclasses
import itertools
from functools import partial

import numpy as np
from msgspec.structs import replace

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.data.imageset import ImageSet
from fissure.engine.jobs.children import child, estimate_child, run_child
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, Step, Takes, register
from fissure.engine.jobs.run_info import Inputs, SetRef
from fissure.engine.methods.selection.select.method import CHOSEN, PAPER, pool_refs
from fissure.engine.methods.training.datasets import (
    check_sets,
    given_sets,
    joined,
    steering_role,
    training_set,
    usable_for_training,
)
from fissure.engine.methods.training.evaluation import ModelEvaluation
from fissure.engine.methods.training.lineage import derived_model, model_made, train_and_store
from fissure.engine.methods.training.params import NEEDS
from fissure.engine.methods.training.timing import ATTACK_STEP, TrainingSpeed
from fissure.engine.methods.training.trainer import Diverged, train
from fissure.engine.workflows.robot.params import RobotParams
from fissure.engine.workflows.robot.report import describe
from fissure.engine.workflows.robot.state import (
    STATE,
    LoopState,
    Retraining,
    SelectionCounts,
    loop_state,
    trial_name,
)

_GENERATING = 3  # takes about as long as so many retrainings


def work(job: Job, params: RobotParams) -> Work[None]:
    assert params.rounds
    training = yield from training_set(job, params.training_images)
    state = loop_state(job)
    rounds = dict.fromkeys(range(params.rounds), 85 / params.rounds)
    phases = Phases({"original": 5, **rounds, "final": 10})
    if state.original is None:
        measuring = ModelEvaluation(job, params, steering_role(job)).measure_original()
        state.original = yield from phases.run("original", measuring)
        state.stopped = state.reason_to_stop(params, 0)
        job.keep(STATE, Record(state))
    while not state.stopped:
        this = _LoopRound(job, params, state, training)
        yield from phases.run(state.rounds, this.run())
        if state.of_round(this.number):
            state.rounds += 1
            state.stopped = state.reason_to_stop(params, job.run.seconds)
        else:
            state.stopped = "no-cases"
        job.keep(STATE, Record(state))
    yield from phases.run("final", _score_once(job, params, state))


def estimate(job: Job, params: RobotParams) -> float:
    """The seconds if it uses its whole budget, and each image gives each generator a case."""
    assert params.rounds
    recipe, images = params.recipe(job.info), params.training_count(job)
    speed, given = TrainingSpeed.of(job, recipe), sum(map(len, given_sets(job)))
    generating, generated = 0.0, 0
    generators = {} if given and params.rounds == 1 else params.generators(job.info)
    for name, settings in generators.items():
        seeds = min(params.seeds_for(name, job.info), images)
        inputs = replace(job.inputs, sets=(), seeds="training", limit=seeds)
        seconds = estimate_child(job, name, settings, inputs)
        generating, generated = generating + (seconds or speed.attack(seeds)), generated + seeds
    shares = params.shares * len(params.strategy)
    total = learned = 0.0
    for rounds in range(1, params.rounds + 1):
        pool, making = (given, 0.0) if given and rounds == 1 else (generated, generating)
        cases = pool * (params.repeats or 1)
        total += making + ATTACK_STEP * speed.step * pool
        total += sum(speed.training(recipe, images + learned + share * cases) for share in shares)
        learned += max(shares) * cases
        if params.seconds is not None and total >= params.seconds:
            break
    total += speed.evaluation(params, rounds * len(shares), "calibration")
    return total + speed.evaluation(params, len(shares))


def _score_once(job: Job, params: RobotParams, state: LoopState) -> Work[None]:
    """The evaluation images are first used here, when every choice has been made."""
    evaluation, final = ModelEvaluation(job, params), state.final(params)
    if final is None:
        yield from evaluation.measure_original()
        return
    job.keep("model", Record(model_made(job, final.name)))
    compared = state.of_round(1)
    names = [final.name, *(trial.name for trial in compared if len(compared) > 1)]
    phases = Phases.equal(len(names))
    for done, name in enumerate(names):
        model = model_made(job, name)
        assert model
        yield from phases.run(done, evaluation.measure(model, name))


class _LoopRound:
    """Tries every strategy and share on one pool, from the model that won the round before."""

    def __init__(self, job: Job, params: RobotParams, state: LoopState, training: ImageSet) -> None:
        self.job, self.params, self.state, self.training = job, params, state, training
        self.number = state.rounds + 1
        self.earlier = state.winners(params)
        model = model_made(job, self.earlier[-1].name) if self.earlier else job.inputs.model
        self.inputs = Inputs(model=model, data=job.inputs.data, train_data=job.inputs.train_data)
        self.calibration = ModelEvaluation(job, params, steering_role(job))

    def run(self) -> Work[None]:
        job, params = self.job, self.params
        choices = list(itertools.product(params.strategy, params.shares))
        pool = job.inputs.sets if self.number == 1 else ()
        phases = Phases({"generate": 0 if pool else _GENERATING, **dict.fromkeys(choices, 1)})
        pool = pool or (yield from phases.run("generate", self._generate()))
        for strategy, share in choices:
            if pool:
                pool = yield from phases.run((strategy, share), self._try(strategy, share, pool))

    def _generate(self) -> Work[tuple[SetRef, ...]]:
        job, generators = self.job, self.params.generators(self.job.info)
        counts = {name: self.params.seeds_for(name, job.info) for name in generators}
        seeds = self._seeds(max(counts.values()))
        pool: list[SetRef] = []
        phases = Phases(dict.fromkeys(generators, 1))
        for name, settings in generators.items():
            inputs = replace(self.inputs, sets=(seeds,), limit=counts[name])
            making = run_child(job, f"{self.number}-generate-{name}", name, settings, inputs)
            made = yield from phases.run(name, making, f"Round {self.number}: running {name}")
            pool += made.outputs
        return tuple(pool)

    def _seeds(self, count: int) -> SetRef:
        """Other training images in each round, if it takes only some."""
        job, stage = self.job, f"seeds-{self.number}"
        if job.stage(stage) is None:
            random = np.random.default_rng(job.random(stage).initial_seed())
            some = self.training.take(random.permutation(len(self.training))[:count])
            job.append(stage, some, {}, name=f"Training images of round {self.number}")
        return job.stage_ref(stage)

    def _try(
        self, strategy: str, share: float, pool: tuple[SetRef, ...]
    ) -> Work[tuple[SetRef, ...]]:
        """Gives the pool with its FOL measured, for the next trial; none if it has no cases."""
        job, state = self.job, self.state
        name = trial_name(self.number, strategy, share)
        settings = {"strategy": strategy, "share": share, "sections": self.params.sections}
        selecting = run_child(job, name, "select", settings, replace(self.inputs, sets=pool))
        phases = Phases({"select": 1, "retrain": 3, "measure": 1})
        selection = yield from phases.run("select", selecting)
        counts = selection.summary(SelectionCounts)
        if not counts.chosen:
            return ()
        trial = next((trial for trial in state.trials if trial.name == name), None)
        if trial is None:
            trial = Retraining(self.number, strategy, share, counts.pool, counts.chosen)
            state.trials.append(trial)
            job.keep(STATE, Record(state))
        if trial.scores is None:
            model = yield from phases.run("retrain", self._retrain(trial))
            trial.scores = yield from phases.run("measure", self.calibration.measure(model, name))
            job.keep(STATE, Record(state))
        return selection.read(pool_refs)

    def _retrain(self, trial: Retraining) -> Work[str]:
        job, params = self.job, self.params
        assert params.repeats
        sets = [self.training]
        for kept in (*self.earlier, trial):
            selection = child(job, kept.name)
            cases = selection.stage(CHOSEN) if selection else None
            assert cases
            sets += [(yield from usable_for_training(job, cases))] * params.repeats
        fixed = yield from self.calibration.make_fixed_set()  # made when the original was measured
        replayed = [job.image_set(ref) for ref in fixed.values()]
        validation = params.validation(job, self.training)
        validation = dataclasses.replace(validation, cases=joined(replayed) if replayed else None)
        model = derived_model(job, f"RobOT {trial.title}", self.inputs.model)
        recipe = params.recipe(job.info)
        training = partial(
            train, job, model, joined(sets), recipe, validation=validation, name=trial.name
        )
        try:
            return (yield from train_and_store(job, model, training, trial.name))
        except Diverged:
            job.keep("model", Record(model_made(job, trial.name)))
            raise


register(
    Method(
        name="robot",
        title="RobOT",
        step=Step.HARDEN,
        about="Makes cases that fool the model, retrains it with the best of them, and repeats.",
        params=RobotParams,
        work=work,
        describe=describe,
        sized=RobotParams.sized,
        estimate=estimate,
        check=check_sets,
        takes=(Takes.MODEL, Takes.TRAINING, Takes.SETS),
        needs=NEEDS,
        paper=PAPER,
        usual_limit=None,
        without_sets="Made by the generators",
        rank=40,
    )
)
