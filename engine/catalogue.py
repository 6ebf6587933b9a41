"""Importing this registers every method. A new method adds one line here."""

import fissure.engine.accuracy
import fissure.engine.attacks.deepfool
import fissure.engine.attacks.fgsm
import fissure.engine.attacks.iterative
import fissure.engine.audit.audit
import fissure.engine.training.train
import fissure.engine.uncertainty.uncertainty  # noqa: F401
from fissure.engine.jobs import method_named, registered

__all__ = ["method_named", "registered"]
