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
import fissure.engine.training.train
import fissure.engine.uncertainty.uncertainty  # noqa: F401
from fissure.engine.jobs import method_named, registered

__all__ = ["method_named", "registered"]
