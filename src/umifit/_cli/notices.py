"""Send log records and warnings to stdout, so that stderr holds nothing but an error."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

logger = logging.getLogger("umifit")


class _NoticeHandler(logging.Handler):
    """Prints each distinct message once: three fits of one matrix log the same things."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record` on one line, unless it was printed before."""
        message = " ".join(record.getMessage().splitlines())
        if message not in self._printed:
            self._printed.add(message)
            print(f"Note: {message}", flush=True)


def _log_warning(message: Warning | str, *_location: object, **_options: object) -> None:
    """Log the `message` of a warning without its source location, as a replacement for `warnings.showwarning`."""
    logger.warning("%s", message)


@contextmanager
def print_notices() -> Iterator[None]:
    """Print the log records and warnings of all libraries as notes, except those addressed to programmers."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may lie outside the locale's encoding
    handler = _NoticeHandler()
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        for category in (DeprecationWarning, FutureWarning, PendingDeprecationWarning):
            warnings.simplefilter("ignore", category)
        # anndata's advice is a Python call. The command reports duplicate names itself.
        warnings.filterwarnings("ignore", ".*names are not unique")
        warnings.showwarning = _log_warning
        logging.getLogger().addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger().removeHandler(handler)
