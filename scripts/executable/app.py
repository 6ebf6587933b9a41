"""A built app, started as on a computer that has nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_PROGRAM = {"win32": "fissure/fissure.com", "darwin": "Fissure.app/Contents/MacOS/fissure"}
# By Windows; by a shared host; for Wine
_ALWAYS_SET = ("SYSTEMROOT", "TEMP", "USERNAME", "OMP_NUM_THREADS", "KMP_AFFINITY")
PATIENCE = 900  # seconds


class Failed(Exception):
    pass


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Failed(complaint)


def program_in(dist: Path) -> Path:
    return dist.resolve() / _PROGRAM.get(sys.platform, "fissure/fissure")


class App:
    def __init__(self, program: Path, home: Path) -> None:
        self.program = program
        self.home = home
        self.environment = {name: os.environ[name] for name in _ALWAYS_SET if name in os.environ}
        self.environment |= {"HOME": str(home), "USERPROFILE": str(home)}
        self.projects = home / "Documents" / "Fissure"
        if sys.platform == "win32":  # which finds a user's folders without the environment
            self.environment |= {"FISSURE_HOME": str(home), "FISSURE_PROJECTS": str(self.projects)}

    def run(self, *arguments: str | Path, **environment: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.program, *arguments],
            cwd=self.home,
            env=self.environment | environment,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE,
        )

    def json(self, *arguments: str | Path, **environment: str) -> Any:
        done = self.run(*arguments, "--json", **environment)
        expect(done.returncode == 0, f"Exit status {done.returncode}:\n{done.stderr}")
        expect("Traceback" not in done.stderr, done.stderr)
        return json.loads(done.stdout)

    def open_window(self, *files: Path, **environment: str) -> subprocess.Popen[bytes]:
        program = self.program.with_suffix(".exe") if sys.platform == "win32" else self.program
        env = self.environment | environment
        return subprocess.Popen([program, *files], cwd=self.home, env=env)
