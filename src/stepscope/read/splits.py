"""Pairing the folders in which Keras, CatBoost and others keep training and validation apart."""

import re
from collections import defaultdict
from collections.abc import Iterable

from stepscope.rules import tags


def pair(runs: Iterable[str]) -> dict[str, list[str]]:
    """For each run of training data, the runs of held-out data that belong with it."""
    families: dict[tuple[str, str], list[str]] = defaultdict(list)
    for run in runs:
        parent, _, name = run.rpartition("/")
        words = re.split(r"[\W_]+", name)
        rest = [word for word in words if not word.isalpha() or tags.subject(word)]
        if len(rest) < len(words):
            families[parent, " ".join(rest)].append(run)
    pairs = {}
    for family in families.values():
        held_out = [run for run in family if tags.is_held_out(run.rpartition("/")[2])]
        training = [run for run in family if run not in held_out]
        if held_out and len(training) == 1:
            pairs[training[0]] = held_out
    return pairs
