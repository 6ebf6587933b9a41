"""One writer for each project. The lock is the operating system's, and dies with its process."""

import errno
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fissure.engine.core.errors import UserError, first_line, writing
from fissure.engine.core.files import beside


class ProjectLock:
    """A lock on a file beside the project. HDF5's own would not survive the rename of a save."""

    def __init__(self, project: Path) -> None:
        self._path = beside(project, f".{project.name}.lock")
        self._lock = FileLock(self._path, thread_local=False, fallback_to_soft=False)
        with writing(project):
            try:
                self._lock.acquire(blocking=False)
            except Timeout as error:
                raise UserError(
                    f"{project.name} is open in another Fissure window or command.",
                    "Close it there first.",
                ) from error
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
                raise UserError(
                    f"The folder of {project.name} does not allow locks ({first_line(error)}).",
                    "Keep the project on a local disk.",
                ) from error

    def release(self) -> None:
        with suppress(OSError):  # filelock leaves its file behind, except on Windows
            self._path.unlink()
        self._lock.release()
