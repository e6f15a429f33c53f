import pytest

import stepscope
from benchmarks import scale


@pytest.mark.slow
def test_the_wide_run_is_healthy_but_for_its_slow_rank(tmp_path):
    scale.record(tmp_path, 60, 2)
    scale.widen(tmp_path, 8)
    found = {
        (each.rule, each.rank) for each in stepscope.check(tmp_path) if each.severity != "info"
    }
    assert found == {("straggler", scale.SLOW_RANK)}
    assert all(scale.read(tmp_path, reader)[2] for reader in scale.READERS)
