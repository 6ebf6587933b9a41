"""Whether a GPU finds what the CPU does. Each function gives a sentence, and whether it does."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.gpu.subjects import Subject
from fissure.engine.core.devices import CPU

_ALLOWED_ERROR = 1e-4  # of the largest logit


def of_one_model(subject: Subject) -> tuple[str, bool]:
    """PGD has the same starts on every device, so only rounding can part the two runs."""
    there = subject.arena.head(subject.scaled(subject.model.ensemble_images) // 2)
    model = there.classifier
    logits, expected = (m.logits(there.images.to(m.device)) for m in (model, model.placed(CPU)))
    error = float((logits.cpu() - expected).abs().max() / expected.abs().max())
    settings = {"epsilon": subject.epsilon, "steps": 5, "quantize": False}
    on_gpu, on_cpu = (there.ours("pgd", device, **settings)() for device in ("", "cpu"))
    count, won = len(logits), on_gpu.columns["success"]
    alike = int((won == on_cpu.columns["success"]).sum())
    answers = model.placed(CPU).logits(torch.from_numpy(on_gpu.images)).argmax(1).numpy()
    held = int((answers != on_gpu.columns["label"])[won].sum())
    text = (
        f"logits within {error:.1g} of the largest; PGD has the same outcome on {alike} of {count} "
        f"images; {held} of its {won.sum()} counterexamples hold on the CPU"
    )
    return text, error <= _ALLOWED_ERROR and alike >= 0.95 * count - 1 and held == won.sum()


def of_every_method(device: torch.device) -> tuple[str, bool]:
    tests = ["-q", "-p", "no:pytest-qt", "-m", "gpu", "tests/engine/methods/test_gpu.py"]
    settings = os.environ | {"FISSURE_TEST_DEVICE": str(device)}
    command, root = [sys.executable, "-m", "pytest", *tests], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=settings, stdout=subprocess.PIPE) as process:
        try:
            while process.poll() is None:  # short waits, which the time limit can interrupt
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=1)
            output = process.communicate()[0].decode(errors="replace")
        finally:
            process.kill()
    if process.returncode:
        print(output, file=sys.stderr)
    return (output.strip().splitlines() or ["pytest did not start"])[-1], not process.returncode
