"""The error that users see."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fissure.engine.core.local_paths import note_in_use
from fissure.engine.core.windows import without_prefixes


class UserError(Exception):
    """Bad input: says what is wrong (`cause`) and what to do about it (`fix`)."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = without_prefixes(cause), without_prefixes(fix)
        super().__init__(self.cause, self.fix)

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


class ConsentNeeded(UserError):
    """A file is a program, and the user has not yet said that this very file may run."""

    def __init__(self, name: str, sha256: str) -> None:
        super().__init__(
            f"{name} is a program: opening it runs code, which could do anything on this computer.",
            "If you trust whoever made it, allow it to run (--trust-code on the command line).",
        )
        self.name = name
        self.sha256 = sha256


class ClusterError(UserError):
    """The Dask cluster failed. The run itself may be sound, and can be resumed."""


class DamagedProject(UserError):
    """Bytes of a project are not those that were written."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(
            f"{path.name} is damaged: {fault}.",
            "Use another copy, or save what is sound in a new project (`fissure rescue`).",
        )
        self.path = path
        self.fault = fault


class ProjectConflict(UserError):
    """The pieces beside a project continue another file than the one that has its name."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path.name} conflicts with the folder {path.name}.pending.",
            "That holds unsaved work on another version of the file, and both are left as they "
            "are. Put that version back, or rename the folder to go on without it. "
            "Fissure can also try to save its work (`fissure rescue`).",
        )
        self.path = path


class HeadNeeded(UserError):
    """A model has several outputs that could each be its class scores."""

    def __init__(self, name: str, heads: Sequence[str]) -> None:
        super().__init__(
            f"{name} has several outputs that could be its class scores: {', '.join(heads)}.",
            "Say which one to test (--head on the command line).",
        )
        self.heads = tuple(heads)


def is_transient(error: UserError) -> bool:
    """Say whether an error is transient, so that its step is retried on resuming, not skipped."""
    return isinstance(error, ConsentNeeded | ClusterError | DamagedProject) or isinstance(
        error.__cause__, OSError | MemoryError
    )


def first_line(error: BaseException) -> str:
    """Return a library's message, short enough to quote inside one of our sentences."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.splitlines()[0][:160]
    lines = str(error).strip().splitlines()
    return lines[0].split(". ")[0][:160].rstrip(".:") if lines else type(error).__name__


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into one `UserError`."""
    note_in_use(path)
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(
            f"Fissure is not allowed to read {path.name}.",
            "Check the file's permissions, and close any program that has it open.",
        ) from error
    except Exception as error:
        raise UserError(
            f"{path.name} could not be read as {kind} ({first_line(error)}).",
            "It may be damaged or cut short: copy or download it again.",
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    note_in_use(path)
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{path} could not be written ({first_line(error)}).",
            "Free some disk space, or choose a folder that you may write to.",
        ) from error
