"""A user's code travels with its method, whatever other threads send meanwhile."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

import toys
from widesweep.spec.methods import pickled_with_code


class Pause:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def test_a_thread_that_ends_first_leaves_the_other_its_code():
    def pack(action):
        return pickled_with_code([Pause(action), toys.spec], "It")

    first_began, second_began = Event(), Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(pack, lambda: (first_began.set(), second_began.wait(0.5)))
        first_began.wait(60)
        second = pool.submit(pack, lambda: (second_began.set(), wait([first], 60)))
    assert first.result() == second.result() == pack(lambda: None)
