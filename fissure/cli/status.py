"""Exit statuses."""

from enum import IntEnum


class Status(IntEnum):
    DONE = 0
    AUDIT_FAILED = 1
    BAD_INPUT = 2
    AUDIT_INCONCLUSIVE = 3
    INTERNAL_ERROR = 4
    INTERRUPTED = 130
