"""Rewrites the manual's page of settings from the registry: python -m scripts.methods_page"""

import re
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from fissure.engine.catalogue import registered
from fissure.engine.jobs.method import Method, Takes
from fissure.engine.jobs.params import Field

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "settings.md"
_PREFACE = """\
# Settings

Every method and its settings, under the step or menu of the window that offers it. A method's name
and keys are the same on the [command line](command-line.md) and in [Python](python.md):

```sh
fissure run fgsm --project p.h5 --model model.onnx --data images --set epsilon=8/255
```

A number may be written as `0.03`, `8/255` or `3%`. With `auto`, Fissure chooses. Where several
values may be given, put commas between them. A key that several methods share is described once.

This page is generated: change a method's declaration, then run `python -m scripts.methods_page`.
"""
_INPUTS = {
    Takes.MODEL: "a model",
    Takes.MODEL_IF_ANY: "a model, unless it trains its own",
    Takes.SECOND_MODEL: "a second model",
    Takes.OTHER_MODELS: "any further models",
    Takes.SEEDS: "images, imported or from a run",
    Takes.SETS: "images, and any sets from other runs",
    Takes.EVALUATION: "evaluation images",
    Takes.TRAINING: "training images",
}
_NEEDS = {"gradients": "give gradients", "layers": "show its layers", "training": "be trainable"}


def page() -> str:
    by_step = groupby(registered(), lambda m: m.step or ("Papers" if m.plan_source else "Ask"))
    steps = [(step, list(methods)) for step, methods in by_step]
    lines = [_PREFACE, "| Step | Methods |", "|---|---|"]
    for step, methods in steps:
        lines.append(f"| {step} | {', '.join(f'[`{m.name}`](#{m.name})' for m in methods)} |")
    first_with: dict[str, str] = {}  # for each row, the method under which it stands
    for step, methods in steps:
        lines += ["", f"## Under {step}"]  # a bare "Audit" would take the method's anchor
        for method in methods:
            lines += ["", *_section(method, first_with)]
    return "\n".join(lines) + "\n"


def _section(method: Method, first_with: dict[str, str]) -> list[str]:
    lines = [f"### {method.name}", "", f"**{_plain(method.title)}.** {_plain(method.about)}", ""]
    lines.append(f"- Takes {'; '.join(_INPUTS.get(role, role) for role in method.takes)}.")
    if method.needs:
        lines.append(f"- The model must {' and '.join(_NEEDS[need] for need in method.needs)}.")
    if method.paper:
        lines.append(f"- Source: {_plain(method.paper)}")
    rows = []
    shared = defaultdict(list)
    for field in method.fields:
        row = _row(field)
        first = first_with.setdefault(row, method.name)
        if first == method.name:
            rows.append(row)
        else:
            shared[first].append(f"`{field.key}`")
    lines += [f"- As for [`{name}`](#{name}): {', '.join(keys)}." for name, keys in shared.items()]
    if rows:
        lines += ["", "| Key | Default | Values | Meaning |", "|---|---|---|---|", *rows]
    return lines


def _row(field: Field) -> str:
    default = field.show(field.default)
    cells = (f"`{field.key}`", default and f"`{default}`", _values(field), _meaning(field))
    return f"| {' | '.join(cells)} |"


def _values(field: Field) -> str:
    if field.kind not in ("bool", "choice", "several"):
        return field.expected().replace(" or a fraction", "").removeprefix("a ")
    choices = ", ".join(f"`{choice}`" for choice in field.choices or ("true", "false"))
    return f"`all`, or any of {choices}" if field.kind == "several" else choices


def _meaning(field: Field) -> str:
    return _plain(f"{field.about.label}: {field.about.help}")


def _plain(text: str) -> str:
    return re.sub(r"[|*<\[\\]", r"\\\g<0>", " ".join(text.split()))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
