import subprocess
import sys
from pathlib import Path

import pytest

import stepscope
from tests.helpers import problems

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("with_*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_it_runs_learns_and_raises_no_alarm(script, tmp_path):
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (run,) = tmp_path.glob("runs/*")
    frame = stepscope.load(run).scalars()
    losses = frame.loc[frame["tag"].isin(["loss", "train_loss", "train/logloss"]), "value"]
    assert losses[-10:].mean() < 0.8 * losses[:5].mean()
    assert problems(run) == []
