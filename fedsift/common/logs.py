"""Progress goes to stderr, as plain lines."""

import logging
import sys

from fedsift.common.words import printable_lines


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for every record, because Flower swaps the stream."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable_lines(self.format(record)), file=sys.stderr, flush=True)


def to_stderr() -> None:
    """Send the `fedsift` logger to stderr, unless the caller has already given it a handler."""
    logger = logging.getLogger("fedsift")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
