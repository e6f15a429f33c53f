"""Saving what was logged when SIGTERM comes, and then letting the signal do what it would have.

A script's own handler is called after a flush. Without one, the runs are ended and the process
dies of the signal. Python runs handlers only on the main thread and between bytecodes, so a
watchdog thread takes over if that is stuck in native code, and ``_sigterm.c`` if the GIL is too.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import math
import os
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from stepscope.notices import bypass_buffer
from stepscope.record import exit_status
from stepscope.record.ending import Terminated
from stepscope.record.stacks import frame_of
from stepscope.storage.parallel import with_timeout

try:
    from stepscope.record._sigterm import install, postpone
except ImportError:  # installed without a compiler, or not on Linux
    install = postpone = lambda seconds, /: None

DEADLINE = 20
"""The most seconds from the signal until death. Kubernetes, Slurm and torchrun allow 30."""
FLUSH_TIMEOUT = 3.0
"""The most seconds that a script's own handler is kept waiting."""

_GIL_PATIENCE, _MAIN_PATIENCE = 5, 0.25
_CREDENTIALS = struct.Struct("3i")

handler_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_handler_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class SigtermClient(NamedTuple):
    """Something with data in memory or in a spool, which is to be saved when SIGTERM comes."""

    hurry: Callable[[float], None]
    """Writes and uploads what it has, waiting at most this many seconds, and stays open."""
    close: Callable[[BaseException | None], None]


class _Default(int):
    """Our handler where there was none. ``signal`` takes it for ``SIG_DFL``, which is 0.

    Scripts and libraries ask what the handler was, to chain to it or to leave it be. They must
    get the answer that they would have got without us.
    """

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _watchdog.terminator == threading.get_ident():  # a second one, as from srun torchrun
            return
        _watchdog.alert()
        _watchdog.terminate(frame)
        time.sleep(DEADLINE)  # the watchdog got there first, and training must not go on


class _Chained:
    """Our handler in front of a script's own, which may leave through ``os._exit``."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _watchdog.was_handled = True
        _watchdog.hurry(FLUSH_TIMEOUT)
        with exit_status.watching_abrupt_exits():
            self.handler(number, frame)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.handler == other)

    def __hash__(self) -> int:
        return hash(self.handler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.handler, name)


class _Watchdog:
    """This process's clients, and the thread that hears of a signal as it arrives."""

    def __init__(self) -> None:
        self.clients: list[SigtermClient] = []
        self.last_heard = self.last_interrupted = -math.inf
        self.was_handled = False
        """Whether a script's own handler has been called."""
        self.seen: object = None
        """The handler that was in place when it was last looked at."""
        self.terminator: int | None = None
        """The thread that is ending the runs."""
        self._address: int | None = None
        self._rearmed = -math.inf
        self._is_terminating = threading.Lock()
        self._thread: threading.Thread | None = None
        self._sockets: tuple[socket.socket, socket.socket] | None = None

    def arm(self) -> None:
        """Put our handler in place, or back in place. Only the main thread can."""
        if not self.clients or threading.current_thread() is not threading.main_thread():
            return
        if is_first := not self._thread:
            self._start()
        handler = _signal.getsignal(signal.SIGTERM)
        if callable(handler):
            if not isinstance(handler, _Default | _Chained) and self._is_pythons():
                _signal.signal(signal.SIGTERM, _Chained(handler))
        # Native code may have a handler that Python knows nothing of, as JAX does. The first
        # process of a container is not killed by a signal that it does not handle.
        elif handler == signal.SIG_DFL and not handler_address(signal.SIGTERM) and os.getpid() > 1:
            self._rearmed = -math.inf if is_first else time.monotonic()
            _signal.signal(signal.SIGTERM, _Default())
            with suppress(OSError):
                install(_GIL_PATIENCE)
        self.seen, self._address = (
            _signal.getsignal(signal.SIGTERM),
            handler_address(signal.SIGTERM),
        )

    def disarm(self) -> None:
        if self._is_terminating.locked():
            return
        if (thread := self._thread) and self._sockets:
            self._thread = None
            with suppress(OSError):
                self._sockets[1].send(b"\0")
            thread.join(FLUSH_TIMEOUT)
        if threading.current_thread() is threading.main_thread():
            self.restore()

    def restore(self) -> None:
        handler, self.seen = _signal.getsignal(signal.SIGTERM), None
        if handler_address(signal.SIGTERM) == self._address:
            if isinstance(handler, _Default):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            elif isinstance(handler, _Chained):
                signal.signal(signal.SIGTERM, handler.handler)
        if sockets := self._sockets:
            self._sockets = None
            if (other := signal.set_wakeup_fd(-1)) != sockets[1].fileno():
                signal.set_wakeup_fd(other)
            for each in sockets:
                each.close()

    def alert(self) -> None:
        """Have the thread keep the deadline, though an event loop may have the wakeup socket."""
        if self._sockets:
            with suppress(OSError):
                self._sockets[1].send(bytes([signal.SIGTERM]))

    def hurry(self, seconds: float) -> None:
        self.last_heard = time.monotonic()
        deadline = self.last_heard + seconds
        for client in self.clients[::-1]:
            with suppress(Exception):
                client.hurry(max(deadline - time.monotonic(), 0))

    def terminate(self, frame: FrameType | None) -> None:
        """End every run and die, unless another thread is doing that."""
        if self._is_terminating.acquire(blocking=False):
            self.terminator = threading.get_ident()
            try:
                postpone(DEADLINE + 1)
                bypass_buffer()
                stack = traceback.extract_stack(frame) if frame else []
                error = None if _is_between_tasks(stack) else Terminated(stack)
                self.hurry(FLUSH_TIMEOUT)  # all of them first, as one may be slow to close
                for client in self.clients[::-1]:
                    with suppress(Exception):
                        client.close(error)
            finally:
                _die()

    def _is_pythons(self) -> bool:
        """Whether no native library has put a handler of its own over the script's."""
        return handler_address(signal.SIGTERM) == handler_address(signal.SIGINT) or (
            not callable(signal.getsignal(signal.SIGINT))
        )

    def _start(self) -> None:
        if not self._sockets:
            self._sockets = socket.socketpair(type=socket.SOCK_DGRAM)
            self._sockets[1].setblocking(False)
            if hasattr(socket, "SO_PASSCRED"):
                self._sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        reader, writer = self._sockets
        reader.setblocking(False)
        with suppress(BlockingIOError):
            while reader.recv(1):  # what came while nothing was being recorded
                pass
        reader.setblocking(True)
        if (other := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)
        self._thread = threading.Thread(
            target=self._run, args=(reader,), name="stepscope-sigterm", daemon=True
        )
        self._thread.start()

    def _run(self, reader: socket.socket) -> None:
        with suppress(OSError):  # it was closed
            while number := _next_signal(reader):
                if number == signal.SIGTERM:
                    self._respond(time.monotonic())
                elif number == signal.SIGINT:
                    self.last_interrupted = time.monotonic()

    def _respond(self, heard: float) -> None:
        # A handler that was put back just now is not the one that the signal met.
        is_ours = isinstance(_signal.getsignal(signal.SIGTERM), _Default)
        if not (self._is_terminating.locked() or (is_ours and self._rearmed < heard - 1)):
            self.hurry(0)
            if self._awaits_handler():
                time.sleep(_MAIN_PATIENCE)
                if self._awaits_handler():
                    _wake_main_thread()
            return
        time.sleep(_MAIN_PATIENCE)
        frame = frame_of(threading.main_thread().ident or 0)
        with suppress(TimeoutError, RuntimeError):  # at exit, no thread can start
            with_timeout(DEADLINE, lambda: self.terminate(frame))
        time.sleep(max(heard + DEADLINE - time.monotonic(), 0))
        _die()

    def _awaits_handler(self) -> bool:
        return not self.was_handled and isinstance(_signal.getsignal(signal.SIGTERM), _Chained)


_watchdog = _Watchdog()
_masks = threading.local()


def protect(client: SigtermClient) -> Callable[[], None]:
    """Have a client saved when SIGTERM comes. Returns a way to cancel."""
    watchdog = _watchdog

    def cancel() -> None:
        if watchdog is _watchdog and client in watchdog.clients:
            watchdog.clients.remove(client)
            if not watchdog.clients:
                watchdog.disarm()

    if os.name == "posix":  # elsewhere no process can catch it
        watchdog.clients.append(client)
        watchdog.seen = None
        rearm()
    return cancel


def rearm() -> None:
    """Follow a script that has changed its handler. This is cheap enough to call at each step."""
    if _signal.getsignal(_signal.SIGTERM) is not _watchdog.seen:
        with suppress(OSError, RuntimeError, ValueError):  # as in a subinterpreter
            _watchdog.arm()


def last_heard() -> float:
    """When SIGTERM last came, by the monotonic clock."""
    return _watchdog.last_heard


def last_interrupted() -> float:
    """When Ctrl-C was last pressed."""
    return _watchdog.last_interrupted


def _is_between_tasks(stack: Sequence[traceback.FrameSummary]) -> bool:
    """A pool ends its idle workers with SIGTERM, and those that it has just told to leave."""
    calls = [(Path(each.filename).parts[-2:], each.name) for each in stack]
    worker, exiting = (
        (("multiprocessing", "pool.py"), "worker"),
        (("multiprocessing", "util.py"), "_exit_function"),
    )
    if (worker, (("multiprocessing", "queues.py"), "get")) in pairwise(calls):
        return True
    module = sys.modules.get("multiprocessing")
    is_pooled = module is not None and "PoolWorker" in module.current_process().name
    return is_pooled and (exiting in calls or calls[-1:] == [worker])


def _next_signal(reader: socket.socket) -> int:
    """A child that native code forked shares the socket, and its signals are not ours."""
    while True:
        data, extras, _, _ = reader.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        if all(_CREDENTIALS.unpack(extra)[0] == os.getpid() for _, _, extra in extras):
            return data[0]


def _wake_main_thread() -> None:
    """Interrupt a blocking call, so that Python runs the handlers that are due.

    A signal that comes just as the main thread hands the GIL to one of ours interrupts nothing.
    Another SIGTERM might call the script's handler twice, so this sends one that means nothing.
    """
    if not handler_address(signal.SIGURG):
        _set_handler_address(signal.SIGURG, ctypes.CDLL(None).getpid)  # any harmless function
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        time.sleep(_MAIN_PATIENCE)
        _set_handler_address(signal.SIGURG, None)


def _die() -> None:
    _set_handler_address(signal.SIGTERM, None)  # unlike signal.signal, from any thread
    os.kill(os.getpid(), signal.SIGTERM)


def _before_fork() -> None:
    # A signal that reached the child before its handler was put back would be lost.
    is_armed = _watchdog.seen is not None
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if is_armed else None


def _after_fork() -> None:
    if (mask := getattr(_masks, "before", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global _watchdog
    parents, _watchdog = _watchdog, _Watchdog()
    try:
        parents.restore()
    finally:
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
