"""Answers the screen that asks about one image, and keeps a try as a run of `ask`."""

import dataclasses
import random
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from fissure.engine.app.setup.request import chosen_inputs
from fissure.engine.app.window.ask_views import (
    AskedImage,
    KeptTry,
    KnownImage,
    Origin,
    Settings,
    TryView,
)
from fissure.engine.app.window.editing import set_label
from fissure.engine.app.window.session import ProjectSession
from fissure.engine.core.progress import Work, within
from fissure.engine.core.records import Record
from fissure.engine.core.wording import joined
from fissure.engine.data.shapes import shape_text
from fissure.engine.jobs import runner
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.params import build
from fissure.engine.jobs.run_info import Inputs, Label, RunInfo, SetRef, run_key
from fissure.engine.methods.ask import subject as subjects
from fissure.engine.methods.ask.asker import Asker, questions_for
from fissure.engine.methods.ask.attack import most_levels
from fissure.engine.methods.ask.changes import change_words
from fissure.engine.methods.ask.params import AskParams
from fissure.engine.methods.ask.pictures import displayable, magnified_change
from fissure.engine.methods.ask.records import kept_subject, with_image
from fissure.engine.methods.ask.reply import Reply
from fissure.engine.methods.ask.state import (
    METHOD,
    ON_THE_TRY,
    SUBJECT,
    TRY,
    Answer,
    Finding,
    Question,
    Subject,
    Try,
)
from fissure.engine.methods.ask.wording import answer_reply, reply_to
from fissure.engine.methods.corruptions.kinds import NAMED, SEVERITIES, TITLES, applicable
from fissure.engine.models.info import ModelInfo
from fissure.engine.models.probe import usable_device
from fissure.engine.project.project import Project

_NAMING = ("photo", "image")
_BEYOND_THE_HARSHEST = 2  # the blur slider's reach, as a multiple of the highest severity


class AskService:
    def __init__(self, session: ProjectSession) -> None:
        self._session = session
        self.forget()

    def forget(self) -> None:
        self._last: tuple[object, Asker] | None = None  # with what it depends on
        # By the picture that they are about, for as long as the window holds that.
        self._found: WeakKeyDictionary[TryView, dict[str, Finding]] = WeakKeyDictionary()

    def _job(self, inputs: Inputs) -> Job:
        """A job of no run. Features and thresholds go into the project, for later questions."""
        project = self._session.project
        run = RunInfo(
            id="unrecorded",
            method=METHOD,
            params={},
            seed=0,
            inputs=inputs,
            edits=project.all_edits(),
        )
        # Looking must not migrate an old project.
        writable = not project.file or (project.file.checksummed and not project.file.read_only)
        device = usable_device(project.load_model(str(inputs.model)), self._session.device)
        return Job(project if writable else project.scratch(), run, device)

    def _asker(self, inputs: Inputs) -> Asker:
        """The last one, with its copy of the model, if it still fits."""
        job = self._job(Inputs(model=inputs.model, data=inputs.data, train_data=inputs.train_data))
        key = self._session.project, job.device, job.inputs, job.run.edits
        if self._last is None or self._last[0] != key:
            self._last = key, Asker(job)
        return self._last[1]

    def open(self, origin: Origin) -> AskedImage:
        subject, inputs, given = self._read(origin)
        asker = self._asker(inputs)
        info, answer = asker.job.info, asker.answer(subject.pixels)
        harshest = NAMED["blur"].amount(SEVERITIES[-1], min(info.input_shape[1:]))
        return AskedImage(
            subject=subject,
            inputs=inputs,
            named_by={key: value for key, value in given.items() if key in _NAMING},
            settings={key: value for key, value in given.items() if key not in _NAMING},
            seen_as=f"As {info.name} sees it: {shape_text(info.input_shape)}",
            class_names=info.class_names,
            questions=questions_for(info),
            kinds={kind: TITLES[kind] for kind in applicable(None, info)},
            most_blur=_BEYOND_THE_HARSHEST * harshest,
            most_levels=most_levels(info),
            unchanged=_view(info, subject, {}, subject.pixels, Try(answer, answer)),
        )

    def _read(self, origin: Origin) -> tuple[Subject, Inputs, Settings]:
        """The image, with the inputs and the settings of a run that would ask about it."""
        project = self._session.project
        inputs = chosen_inputs(project)
        match origin:
            case KeptTry():
                run = project.run_info(origin.run)
                subject = kept_subject(Job(project, run, self._session.device))
                return subject, run.inputs, dict(run.params)
            case Path():
                subject = subjects.photo_subject(self._job(inputs), origin)
                return subject, inputs, {"photo": subject.identity.name}
            case np.ndarray():
                subject = subjects.pasted_subject(self._job(inputs), origin)
                return subject, inputs, {"photo": subject.identity.name}
            case SetRef():
                inputs, source = _located(project, origin, inputs)
            case KnownImage():
                seeds = "training" if origin.training else "evaluation"
                inputs, source = (
                    replace(origin.inputs or inputs, sets=(), seeds=seeds),
                    origin.source,
                )
                if source is None:
                    source = int(random.choice(self._job(inputs).seeds.source))
        subject = subjects.chosen_subject(self._job(inputs), AskParams(image=source))
        return subject, inputs, {"image": source}

    def change(self, asked: AskedImage, settings: Settings) -> Work[TryView]:
        asker, before = self._asker(asked.inputs), asked.unchanged.answers.before
        params = build(AskParams, settings)
        if not params.changes_anything:
            return dataclasses.replace(asked.unchanged, settings=settings)
        pixels = yield from within(asker.tried(asked.subject, params, before), 0, 1)
        answers = Try(before, asker.answer(pixels))
        return _view(asker.job.info, asked.subject, settings, pixels, answers)

    def question(self, asked: AskedImage, question: Question) -> Work[Reply]:
        asker = self._asker(asked.inputs)
        found = yield from asker.find(question, asked.subject)
        self._found.setdefault(asked.unchanged, {})[question] = found
        return reply_to(found, asked.unchanged.answers.before, asker.job.info)

    def screen(self, asked: AskedImage, shown: TryView) -> Work[Reply]:
        """What the detector makes of a try."""
        asker = self._asker(asked.inputs)
        tried = dataclasses.replace(asked.subject, pixels=shown.pixels)
        found = yield from asker.find("detector", tried)
        self._found[shown] = {ON_THE_TRY: found}
        return reply_to(found, shown.answers.after, asker.job.info)

    def keep(self, asked: AskedImage, shown: TryView) -> str:
        """Records a run that holds the very pixels and answers on show. `complete` ends it."""
        project, subject = self._session.project, asked.subject
        kept = {
            SUBJECT: with_image(subject.identity, subject.pixels),
            TRY: with_image(shown.answers, shown.pixels),
        }
        settings = asked.named_by | shown.settings
        run = runner.start(project, METHOD, settings, asked.inputs, kept=kept)
        name = subject.identity.name.rpartition("/")[2]
        set_label(project, run_key(run), Label(f"Try with {name}"))
        return run

    def complete(self, asked: AskedImage, shown: TryView, run: str) -> Work[None]:
        """Only the questions that the screen has not answered are asked again."""
        project = self._session.project
        known = self._found.get(asked.unchanged, {}) | self._found.get(shown, {})
        job = Job(project, project.run_info(run), self._session.device)
        job.keep_all({name: Record(found) for name, found in known.items()})
        yield from runner.execute(project, run, self._session.device)


def _located(project: Project, ref: SetRef, chosen: Inputs) -> tuple[Inputs, int | None]:
    """A run's image is judged by that run's model. An unchanged one goes by its number alone."""
    used, model = project.run_info(str(ref.run)).inputs, project.stage_model(ref)
    data = used.data or chosen.data
    training = used.train_data or (chosen.train_data if data == chosen.data else None)
    inputs, image = Inputs(model=model, data=data, train_data=training), project.stage_images(ref)
    if image.bank.key == f"data/{data}@{model}":
        return inputs, int(image.source[0])
    return replace(inputs, sets=(ref,)), None


def _view(
    model: ModelInfo, subject: Subject, settings: Settings, pixels: np.ndarray, answers: Try
) -> TryView:
    def shares(answer: Answer) -> np.ndarray:
        return np.bincount(answer.classes, answer.shares, minlength=model.classes)

    change, factor = magnified_change(subject.pixels, pixels)
    return TryView(
        settings=settings,
        changes=joined(change_words(build(AskParams, settings), model)),
        pixels=pixels,
        picture=displayable(pixels),
        change=displayable(change),
        factor=factor,
        answers=answers,
        reply=answer_reply(answers.before, answers.after, subject.identity.label, model),
        before=shares(answers.before),
        after=shares(answers.after),
    )
