"""Images left standing by pyautoattack's standard version, `autoattack` and `worst-case`.

Each measurement runs on one thread and is kept in benchmarks/.cache, so the command resumes.
Every tool's images are checked and counted alike, with the plain PyTorch network.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fissure
from benchmarks.subjects import SUBJECTS, none_set_aside

CASES = {"robust-lenet5": (0.3, 500), "advertorch-lenet": (0.3, 200), "resnet20": (1 / 255, 100)}
RIVAL = "pyautoattack"
TOOLS = (RIVAL, "autoattack", "worst-case")
CACHE = Path(__file__).parent / ".cache"


def rival(name: str) -> Tensor:
    from pyautoattack import AutoAttack

    epsilon, count = CASES[name]
    attack = AutoAttack(
        SUBJECTS[name].network(), eps=epsilon, norm="Linf", version="standard", seed=0
    )
    return attack.run_standard_evaluation(*SUBJECTS[name].images(count))[0]


@none_set_aside()
def ours(name: str, method: str) -> Tensor:
    """From the files, so the time includes reading them and checking the model."""
    subject, (epsilon, count) = SUBJECTS[name], CASES[name]
    model = fissure.load_model(subject.model_path, scale=1, mean=subject.mean, std=subject.std)
    run = fissure.run(
        method, model, subject.data_path, limit=count, device="cpu", epsilon=epsilon, quantize=False
    )
    print(f"{name}, {method}, {run.seconds:.0f} s: {run.summary}", flush=True)
    return torch.from_numpy(run.images[np.argsort(run.columns["source"])])


def standing(name: str, attacked: Tensor) -> int:
    epsilon, count = CASES[name]
    network, (images, labels) = SUBJECTS[name].network(), SUBJECTS[name].images(count)
    assert (attacked - images).abs().max() <= epsilon + 1e-6, "an image is outside the budget"
    assert attacked.min() >= 0 and attacked.max() <= 1, "a pixel is outside its range"
    right_before, right_after = (network(x).argmax(1) == labels for x in (images, attacked))
    return int((right_before & right_after).sum())


def measure(name: str, tool: str) -> dict[str, float]:
    kept = CACHE / f"autoattack-{name}-{tool}.json"
    if not kept.exists():
        wall, cpu = time.perf_counter(), time.process_time()
        attacked = rival(name) if tool == RIVAL else ours(name, tool)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        CACHE.mkdir(exist_ok=True)
        kept.write_text(
            json.dumps({"standing": standing(name, attacked), "wall": wall, "cpu": cpu})
        )
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    lines = ["| Model | Images | Tool | Left standing | CPU seconds | Speed |", "|---" * 6 + "|"]
    for name in chosen.models:
        for tool in chosen.tools:
            found = measure(name, tool)
            raced = RIVAL in chosen.tools
            speed = f"{measure(name, RIVAL)['cpu'] / found['cpu']:.1f}×" if raced else ""
            cells = name, CASES[name][1], tool, found["standing"], round(found["cpu"])
            lines.append(f"| {' | '.join(map(str, cells))} | {speed} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
