"""Waiting for several requests at once."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

WIDTH = 8


def in_parallel(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """``map``, on threads. Each call has its own pool, so calls may nest without deadlock."""
    items = list(items)
    if len(items) < 2:
        return [action(item) for item in items]
    pool = ThreadPoolExecutor(WIDTH, "stepscope-io")
    try:
        try:
            results = pool.map(action, items)
        except RuntimeError:  # the interpreter is exiting, and pools take no more work
            return [action(item) for item in items]
        return list(results)
    finally:
        pool.shutdown(cancel_futures=True)


def within(seconds: float, action: Callable[[], R]) -> R:
    """Raise ``TimeoutError`` if a driver is still retrying by then, and leave it to itself."""
    result: Future[R] = Future()

    def run() -> None:
        try:
            result.set_result(action())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="stepscope-io", daemon=True)
    thread.start()
    thread.join(seconds)
    return result.result(0)
