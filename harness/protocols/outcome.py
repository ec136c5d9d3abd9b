"""Lists the ways in which a request can end. Run folders store the numbers, so they are fixed."""

from enum import IntEnum, unique

PASSING_STATUSES = (408, 429, 502, 503, 504)  # Temporary: the request itself may be fine.


@unique
class Outcome(IntEnum):
    OK = 0
    CANCELLED = 1  # By the client, as planned: neither a success nor a failure.
    HTTP_ERROR = 2
    ERROR_EVENT = 3
    ENDED_EARLY = 4
    NO_TOKENS = 5
    MALFORMED_STREAM = 6
    OVER_SIZE_LIMIT = 7
    TIMEOUT = 8
    CONNECTION_ERROR = 9
    NOT_SENT = 10
    WORKER_LOST = 11
    MALFORMED_REPLY = 12  # Of embeddings, which are not streamed.
    TOO_MANY_OPEN_FILES = 13  # In the client.

    def cause(self, status: int, refused: str = "") -> str:
        """Name a failure's cause. `refused` is a feature that the server is known to reject."""
        if refused:
            return f"{self.cause(status)} for {refused}"
        if self is Outcome.HTTP_ERROR:
            return f"HTTP {status}"
        return self.name.lower().replace("_", " ")
