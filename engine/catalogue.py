"""Importing this registers every method. A new method adds one line here."""

import fissure.engine.accuracy
import fissure.engine.attacks.cw
import fissure.engine.attacks.deepfool
import fissure.engine.attacks.ensemble.apgd
import fissure.engine.attacks.ensemble.autoattack
import fissure.engine.attacks.ensemble.fab
import fissure.engine.attacks.ensemble.square
import fissure.engine.attacks.ensemble.worst_case
import fissure.engine.attacks.fgsm
import fissure.engine.attacks.fmn
import fissure.engine.attacks.iterative
import fissure.engine.attacks.jsma
import fissure.engine.attacks.patch
import fissure.engine.attacks.substitute
import fissure.engine.audit.audit
import fissure.engine.corruptions.corruptions
import fissure.engine.coverage.coverage
import fissure.engine.defences.deflection
import fissure.engine.defences.distillation
import fissure.engine.defences.matrix
import fissure.engine.defences.smoothing
import fissure.engine.defences.transformation
import fissure.engine.detection.binary
import fissure.engine.detection.combined
import fissure.engine.detection.mutation.detect
import fissure.engine.detection.mutation.mutants
import fissure.engine.detection.squeezing
import fissure.engine.generation.comparison
import fissure.engine.generation.fuzzers.adapt
import fissure.engine.generation.fuzzers.deephunter
import fissure.engine.generation.fuzzers.deepxplore
import fissure.engine.generation.fuzzers.dlfuzz
import fissure.engine.generation.fuzzers.fol_fuzz
import fissure.engine.generation.fuzzers.tensorfuzz
import fissure.engine.generation.kuk.genetic
import fissure.engine.generation.kuk.gradient
import fissure.engine.hardening.compare
import fissure.engine.hardening.harden
import fissure.engine.hardening.robot
import fissure.engine.papers.kuk
import fissure.engine.papers.kuk_follow_up
import fissure.engine.papers.mmutant
import fissure.engine.papers.peacepact
import fissure.engine.papers.reproduce
import fissure.engine.papers.robot
import fissure.engine.plans.method
import fissure.engine.selection.evaluation
import fissure.engine.selection.prioritise
import fissure.engine.selection.select
import fissure.engine.training.adversarial
import fissure.engine.training.retrain
import fissure.engine.training.retrain_groups
import fissure.engine.training.train
import fissure.engine.uncertainty.uncertainty  # noqa: F401
from fissure.engine.jobs import method_named, registered

__all__ = ["method_named", "registered"]
