"""A brief measure of a model's speed, from which the window tells how long its tools will take."""

import time

import torch

from fissure.engine.app.setup.request import chosen_inputs
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.core.devices import taking_turns
from fissure.engine.core.progress import Progress, Work
from fissure.engine.models.parts import is_costly
from fissure.engine.models.probe import usable_device

_ENOUGH_SECONDS = 0.1


def measure_pace(session: ProjectSession) -> Work[tuple[float, bool]]:
    """The seconds in which the chosen model scores one image, and whether it is a costly one."""
    return taking_turns(_measure(session), session.devices.device)


def _measure(session: ProjectSession) -> Work[tuple[float, bool]]:
    chosen = chosen_inputs(session.project).model
    assert chosen
    stored = session.project.load_model(chosen)
    model = stored.placed(usable_device(stored, session.devices.device))
    count, quickest = 1, float("inf")
    while True:
        yield Progress(0)
        images = torch.full((count, *model.info.input_shape), 0.5, device=model.device)
        began = time.perf_counter()
        model.logits(images).cpu()
        spent = time.perf_counter() - began
        quickest = min(quickest, spent / count)
        # A first pass also pays for loading kernels, so it is never the last.
        if count > 1 and (spent > _ENOUGH_SECONDS or count >= model.batch_size):
            return quickest, is_costly(model)
        count *= 2
