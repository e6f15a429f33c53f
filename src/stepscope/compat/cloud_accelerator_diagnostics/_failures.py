import logging
from collections.abc import Iterator
from contextlib import contextmanager

from stepscope.errors import StepscopeError


@contextmanager
def logged() -> Iterator[None]:
    """Log an error in place of raising it. One that explains itself needs no traceback."""
    try:
        yield
    except Exception as error:
        unexpected = not isinstance(error, StepscopeError)
        logging.getLogger(__package__).error("%s", error, exc_info=unexpected)
