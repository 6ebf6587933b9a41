"""Sets the rough costs on the window's cards beside what each tool takes with its usual settings.

A cost is processor time for each image, in times of scoring one. A tool that has not ended after
--seconds is stopped, and its time is scaled up from its progress, which is marked with ~.
"""

import argparse
import math
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

from fissure.engine import catalogue
from fissure.engine.app.setup.request import chosen_inputs
from fissure.engine.app.window.pace import measure_pace
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.core.devices import choose_device
from fissure.engine.core.errors import UserError
from fissure.engine.core.progress import finish
from fissure.engine.jobs import runner
from fissure.engine.jobs.run_info import Inputs
from fissure.engine.project.project import Project
from fissure.gui.methods.tools import TOOLS


def seconds_for(session: ProjectSession, method: str, most: float) -> tuple[float, bool]:
    """Also says whether the run came to its end."""
    given = Inputs(sample=catalogue.method_named(method).usual_limit)
    run, began = session.start(method, {}, given, 0), time.process_time()
    with closing(runner.execute(session.project, run, session.device, math.inf)) as work:
        for progress in work:
            if (spent := time.process_time() - began) > most:
                return (spent / progress.fraction if progress.fraction else math.inf), False
    return time.process_time() - began, True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="with a model and images; it is not changed")
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--seconds", type=float, default=math.inf)
    options = parser.parse_args()
    project = Project.open(options.project, read_only=True)
    session = ProjectSession(choose_device("cpu"))
    session.project = project
    with mock.patch("time.perf_counter", time.process_time):
        pace, costly = finish(measure_pace(session))
    images = project.data_info(str(chosen_inputs(project).data)).count
    print(f"Scoring one image takes {1000 * pace:.3g} ms.\n")
    print("| Tool | Seconds | Cost | On its card |\n|---|---|---|---|")
    for tool in (tool for tools in TOOLS.values() for tool in tools):
        told = tool.on_costly if costly else tool.on_small
        if told is None or (options.methods and tool.method not in options.methods):
            continue
        session.project = project.scratch()
        with suppress(UserError):  # it needs more than the project holds
            seconds, ended = seconds_for(session, tool.method, options.seconds)
            usual = catalogue.method_named(tool.method).usual_limit
            count = min(images, tool.most_images or usual or images)
            figures = f"{'' if ended else '~'}{seconds:.1f} | {seconds / count / pace:,.1f}"
            print(f"| `{tool.method}` | {figures} | {told:,} |", flush=True)


if __name__ == "__main__":
    main()
