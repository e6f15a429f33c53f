"""What happens in a trial. The seed decides all of it but the threads' and processes' timing."""

import random
from typing import NamedTuple

WEATHERS = ("outage", "throttling", "lost_replies", "silence")
CHILDREN = ("closes", "is_killed", "idles")
"""A forked child logs and closes, logs and dies, or outlives the job as a loader's worker may."""
ENDINGS = ("close", "exception", "kill", "kill", "sigterm", "sigterm_exit", "sigterm_close")
"""SIGTERM meets no handler, one that calls ``sys.exit``, or one that closes the recorder."""
MAX_STEPS = 600


class Event(NamedTuple):
    index: int
    """How many steps of its attempt come before it."""
    kind: str
    detail: object = None


class Attempt(NamedTuple):
    restart: str
    """``resume``, ``checkpoint`` or ``afresh``."""
    steps: int
    pause: float
    events: list[Event]
    ending: str
    blow_after: float
    """Seconds from the fork until a signal, which may fall in ``start`` or in ``close``."""
    weather: str
    room: int | None
    """The bytes that are free when it starts, if the disk is nearly full."""


class Plan(NamedTuple):
    is_remote: bool
    upload_interval: float
    attempts: list[Attempt]
    flips: int


def draw(seed):
    rng = random.Random(seed)
    is_remote = rng.random() < 0.6
    attempts = [_attempt(rng, is_remote) for _ in range(rng.randint(2, 4))]
    return Plan(is_remote, rng.choice([0.05, 0.3, 60]), attempts, rng.choice([0, 0, 1, 3, 6]))


def _attempt(rng, is_remote):
    steps, seconds = rng.randint(20, MAX_STEPS), rng.choice([0.2, 0.6, 1.5, 3.5])

    def spell(kind, bad, good):
        """Half of them last to the attempt's end."""
        first = rng.randrange(steps)
        return [
            Event(first, kind, bad),
            Event(rng.randint(first + 1, 2 * steps - first), kind, good),
        ]

    events = [Event(rng.randrange(steps), "flush") for _ in range(rng.randint(0, 6))]
    events += [
        Event(rng.randrange(steps), "fork", rng.choice(CHILDREN))
        for _ in range(rng.choice([0, 0, 1, 2]))
    ]
    if rng.random() < 0.35:
        events += spell("disk", rng.choice([0, 0, 4096, 16384]), None)
    if is_remote and rng.random() < 0.7:
        events += spell("weather", rng.choice(WEATHERS), "calm")
    return Attempt(
        restart=rng.choice(["resume", "resume", "checkpoint", "checkpoint", "afresh"]),
        steps=steps,
        pause=seconds / steps,
        events=sorted((each for each in events if each.index < steps), key=lambda each: each.index),
        ending=rng.choice(ENDINGS),
        blow_after=rng.uniform(0, 0.1 if rng.random() < 0.1 else 1.4 * seconds),
        weather="throttling" if is_remote and rng.random() < 0.2 else "calm",
        room=rng.choice([0, 4096, 8192, 16384]) if rng.random() < 0.07 else None,
    )
