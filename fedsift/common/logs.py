"""Progress goes to stderr, as plain lines."""

import logging
import sys


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)  # Flower swaps the stream


def to_stderr() -> None:
    """Does nothing if the caller has already set the `fedsift` logger up."""
    logger = logging.getLogger("fedsift")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
