import threading
import time

from stepscope.storage.parallel import in_parallel_if_slow


def test_work_goes_to_threads_once_it_is_seen_to_wait():
    def wait(number):
        time.sleep(0.05)
        return number, threading.current_thread() is caller

    caller = threading.current_thread()
    assert in_parallel_if_slow(wait, range(4))[1:] == [(1, False), (2, False), (3, False)]
