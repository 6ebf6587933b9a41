"""The `ask` method puts every question to one image, and keeps one try with changes to it."""

from dataclasses import replace

from fissure.engine.core.progress import Phases, Work
from fissure.engine.core.records import Record
from fissure.engine.jobs.context import Job
from fissure.engine.jobs.method import Method, register
from fissure.engine.methods.ask.asker import Asker, questions_for
from fissure.engine.methods.ask.params import AskParams
from fissure.engine.methods.ask.records import kept_image, kept_subject, with_image
from fissure.engine.methods.ask.report import describe
from fissure.engine.methods.ask.state import METHOD, ON_THE_TRY, SUBJECT, TRY, Try
from fissure.engine.methods.ask.subject import chosen_subject


def begin(job: Job, params: AskParams) -> dict[str, Record]:
    """The image is kept with the run, which so needs its file no longer."""
    subject = chosen_subject(job, params)
    return {SUBJECT: with_image(subject.identity, subject.pixels)}


def work(job: Job, params: AskParams) -> Work[None]:
    asker, subject, questions = Asker(job), kept_subject(job), questions_for(job.info)
    phases = Phases({TRY: 1, **dict.fromkeys(questions, 4), ON_THE_TRY: 1})
    if not job.kept(TRY):
        before = asker.answer(subject.pixels)
        pixels = yield from phases.run(TRY, asker.tried(subject, params, before))
        job.keep(TRY, with_image(Try(before, asker.answer(pixels)), pixels))
    for question in questions:
        if not job.kept(question):
            found = yield from phases.run(question, asker.find(question, subject))
            job.keep(question, Record(found))
    if params.changes_anything and not job.kept(ON_THE_TRY):
        tried = replace(subject, pixels=kept_image(job, TRY))
        found = yield from phases.run(ON_THE_TRY, asker.find("detector", tried))
        job.keep(ON_THE_TRY, Record(found))


register(
    Method(
        name=METHOD,
        title="Ask about one image",
        step=None,
        about="Says what the model answers for one image, what turns that answer, whether a "
        "detector would flag the image, and which known images are most like it.",
        params=AskParams,
        work=work,
        describe=describe,
        begin=begin,
        usual_limit=None,
        explains_missing_labels=True,
        rank=0,
    )
)
