"""What one process has done, in shared memory: no fault reaches it, and it outlives a kill."""

import ctypes
import mmap

import numpy as np

from benchmarks.faults.plans import MAX_STEPS

TENSOR_INTERVAL = 40
_STRIDE = 1000


class Journal(ctypes.Structure):
    """Each count is of steps, from the first of the process."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("first_step", ctypes.c_int),
        ("has_started", ctypes.c_bool),
        ("was_refused", ctypes.c_bool),
        ("has_closed", ctypes.c_bool),
        ("is_disk_full", ctypes.c_bool),
        ("begun", ctypes.c_int),
        ("logged", ctypes.c_int),
        ("safe", ctypes.c_int),  # logged before a flush or a close that had room, and returned
        ("filled_at", ctypes.c_double),  # when the disk first filled
        ("died_at", ctypes.c_double),
        ("longest_log", ctypes.c_double),
        ("longest_wait", ctypes.c_double),  # in start, flush or close
        ("times", ctypes.c_double * MAX_STEPS),
    )

    @classmethod
    def create(cls, number):
        journal = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        journal.number = number
        return journal

    def value(self, index):
        """It says who logged it and when, and fits in 32 bits."""
        return self.number * _STRIDE + index


def author_of(value):
    """The journal's number and the index, of a value that was logged."""
    return divmod(value, _STRIDE)


def tensor_of(value):
    return np.arange(50.0) + value
