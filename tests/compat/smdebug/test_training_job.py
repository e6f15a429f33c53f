"""``TrainingJob``, against a SageMaker on loopback."""

import math
import textwrap
import threading

import pytest

import stepscope
from stepscope.compat.smdebug.profiler.analysis.notebook_utils import StepHistogram, TrainingJob
from stepscope.compat.smdebug.profiler.system_metrics_reader import S3SystemMetricsReader
from stepscope.errors import NotFoundError
from tests.clouds.conftest import sagemaker, start_service, use_service  # noqa: F401
from tests.clouds.services import BUCKET
from tests.compat.smdebug.profiles import cpu, write_system

pytestmark = pytest.mark.cloud


@pytest.fixture
def service(sagemaker):  # noqa: F811
    return sagemaker


def test_it_finds_the_profilers_output_and_its_waits_end_with_the_job(service, tmp_path, capsys):
    config = {"S3OutputPath": f"s3://{BUCKET}/old/", "ProfilingIntervalInMilliseconds": 500}
    running = service.add("old", "InProgress", ProfilerConfig=config)
    job, output = TrainingJob("old", "us-east-1"), f"s3://{BUCKET}/old/old/profiler-output"
    assert job.get_config_and_profiler_s3_output_path() == (config, output)
    assert job.get_sm_client().meta.region_name == "us-east-1"
    assert job.describe_training_job()["TrainingJobStatus"] == "InProgress"

    path = write_system(tmp_path, range(3), cpu(0, float))
    key = f"old/old/profiler-output/{path.relative_to(tmp_path).as_posix()}"
    threading.Timer(0.3, service.s3.upload_file, [str(path), BUCKET, key]).start()
    job.wait_for_sys_profiling_data_to_be_available()
    events = job.get_systems_metrics_reader().get_events(0, math.inf)
    assert [each.value for each in events] == [0, 1, 2]
    assert S3SystemMetricsReader(output).get_events(0, math.inf) == events

    failed = {"TrainingJobStatus": "Failed", "SecondaryStatus": "Failed"}
    threading.Timer(0.3, running.state.update, [failed]).start()
    job.wait_for_framework_profiling_data_to_be_available()
    assert "is over (Failed), and left no framework metrics" in capsys.readouterr().err
    assert job.get_framework_metrics_reader().get_timestamp_of_latest_available_file() == 0


def test_a_job_that_is_unknown_or_has_no_output_is_an_error(service):
    service.add("bare", ProfilerConfig={"DisableProfiler": True})
    for name, why in ("typo", "does not exist"), ("bare", "SageMaker uploads none"):
        with pytest.raises(NotFoundError, match=why):
            TrainingJob(name)


RECORDER = """
    import time
    import stepscope

    with stepscope.start() as recorder:
        for step in range(20):
            time.sleep(0.1)
            recorder.log({"loss": 1 / (step + 1)})
"""
HOOK = """
    import time
    import torch
    import stepscope.compat.smdebug.pytorch as smd

    hook, model = smd.get_hook(create_if_not_exists=True), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hook.register_module(model)
    for step in range(20):
        loss = model(torch.randn(4, 2)).square().mean()
        time.sleep(0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize("script", [RECORDER, HOOK], ids=["recorder", "hook"])
def test_it_attaches_to_a_job_that_stepscope_launched(service, tmp_path, monkeypatch, script):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(textwrap.dedent(script))
    monkeypatch.chdir(project)
    monkeypatch.setenv("STEPSCOPE_JOBS_DIR", str(tmp_path / "jobs"))
    options = {"role": "arn:aws:iam::123456789012:role/training", "output": f"s3://{BUCKET}/new"}
    launched = stepscope.Job("train.py", backend="sagemaker", hook=script is HOOK, **options)
    launched.submit(wait=False)
    (name,) = service.jobs

    job = TrainingJob(name if script is HOOK else f"sagemaker://{name}@us-east-1")
    assert job.profiler_s3_output_path == f"s3://{BUCKET}/new/{name}/tensorboard-output"
    job.wait_for_sys_profiling_data_to_be_available()
    job.wait_for_framework_profiling_data_to_be_available()
    assert job.get_systems_metrics_reader().get_events(0, math.inf, event_type="memory")
    chart = StepHistogram(job.get_framework_metrics_reader())
    chart.plot(show_workers=False)
    launched.wait()
    chart.update_data(None)
    seconds = chart.step_metrics["Step:ModeKeys.TRAIN"]
    assert (len(seconds), seconds[1:].min() > 0.099) == (20, True)
