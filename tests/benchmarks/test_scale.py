import pytest

import stepscope
from benchmarks import scale
from stepscope.formats.updates import UpdateBlock


@pytest.mark.slow
def test_the_wide_run_is_healthy_but_for_its_slow_rank(tmp_path):
    scale.record(tmp_path, 60, 2)
    scale.widen(tmp_path, 8)
    found = {
        (each.rule, each.rank) for each in stepscope.check(tmp_path) if each.severity != "info"
    }
    assert found == {("straggler", scale.SLOW_RANK)}
    assert all(scale.read(tmp_path, reader)[2] for reader in scale.READERS)


@pytest.mark.slow
def test_the_slow_run_has_the_same_steps_in_a_batch_for_each_second(tmp_path):
    scale.record(tmp_path / "fast", 300, 2)
    scale.slow_down(tmp_path / "fast", tmp_path / "slow")
    fast, slow = (stepscope.load(tmp_path / name) for name in ("fast", "slow"))
    assert slow.stats().equals(fast.stats())
    assert slow.spans().equals(fast.spans())
    batches = scale.take_batches(*(tmp_path / "slow" / "stepscope").iterdir())
    sizes = [len(rows[0].steps) for _, rows in batches if isinstance(rows[0], UpdateBlock)]
    assert (max(sizes), sum(sizes)) == (scale.STEPS_A_SECOND, 300)
