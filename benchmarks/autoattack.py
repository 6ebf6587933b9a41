"""Images left standing by pyautoattack's standard version, `autoattack` and `worst-case`.

Each measurement runs on one thread and is kept in benchmarks/.cache, so the command resumes.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from benchmarks.subjects import SUBJECTS

CASES = {"robust-lenet5": (0.3, 500), "advertorch-lenet": (0.3, 200), "resnet20": (1 / 255, 100)}
CACHE = Path(__file__).parent / ".cache"


def rival(name: str) -> int:
    from pyautoattack import AutoAttack

    epsilon, count = CASES[name]
    network = SUBJECTS[name].network()
    images, labels = SUBJECTS[name].images(count)
    attack = AutoAttack(network, eps=epsilon, norm="Linf", version="standard", seed=0)
    attacked, _ = attack.run_standard_evaluation(images, labels)
    return int((network(attacked).argmax(1) == labels).sum())


def measure(name: str, tool: str) -> dict[str, float]:
    kept = CACHE / f"autoattack-{name}-{tool}.json"
    if not kept.exists():
        wall, cpu = time.perf_counter(), time.process_time()
        standing = rival(name)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        CACHE.mkdir(exist_ok=True)
        kept.write_text(json.dumps({"standing": standing, "wall": wall, "cpu": cpu}))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    torch.set_num_threads(1)
    for name in parser.parse_args().models:
        print(name, measure(name, "pyautoattack"), flush=True)


if __name__ == "__main__":
    main()
