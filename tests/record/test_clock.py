"""The rules for steps when no optimizer is watched. Those with one are tested with PyTorch."""

import pytest

import stepscope
from tests.helpers import points


@pytest.mark.parametrize(
    ("calls", "steps"),
    [
        (["a", "b", "a", "b"], {"a": [0, 1], "b": [0, 1]}),
        (["a", "a", "a", "v", "a", "v"], {"a": [0, 1, 2, 3], "v": [2, 3]}),
        (["a@10", "v", "a@20", "v", "a"], {"a": [10, 20, 21], "v": [10, 20]}),
        (["n", "a@1", "a@2", "v"], {"a": [1, 2], "v": [2]}),
        (["a", "a", "a", "e@0", "a", "e@1", "a"], {"a": [0, 1, 2, 3, 4], "e": [0, 1]}),
        (["a", "t@4096", "a", "t@8192", "a"], {"a": [0, 1, 2], "t": [4096, 8192]}),
    ],
    ids=["in turn", "rare", "given", "from one", "epochs", "tokens"],
)
def test_log_advances_when_a_tag_repeats(tmp_path, calls, steps):
    with stepscope.start(tmp_path) as recorder:
        for call in calls:
            tag, _, step = call.partition("@")
            recorder.log({tag: 0}, int(step) if step else None)
    assert {tag: [step for step, _ in points(tmp_path, tag)] for tag in steps} == steps
