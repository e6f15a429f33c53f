import json
import re
import subprocess

import pytest

import stepscope
from stepscope.errors import ConfigError, NotFoundError
from tests.jobs.conftest import OCI_PLACE, backend_named
from tests.jobs.test_sources import commit

pytestmark = pytest.mark.cloud


@pytest.fixture
def oci(request):
    return backend_named("oci", request)


def test_the_request_survives_the_sdks_own_models(oci, write):
    options = {"shape": "VM.Standard2.1", "subnet": "ocid1.subnet.a", "block_storage_gb": 200}
    options |= {"conda": "pytorch28", "log": "ocid1.log.a", "max_runtime": "90 s"}
    job = oci.job(write("train.py"), **options)
    request = job.dry_run()["request"]
    assert request["jobInfrastructureConfigurationDetails"] == {
        "jobInfrastructureType": "STANDALONE",
        "shapeName": "VM.Standard2.1",
        "subnetId": "ocid1.subnet.a",
        "blockStorageSizeInGBs": 200,
    }
    assert request["jobConfigurationDetails"]["maximumRuntimeInMinutes"] == 2
    assert request["jobLogConfigurationDetails"]["enableAutoLogCreation"] is False
    variables = request["jobConfigurationDetails"]["environmentVariables"]
    assert (variables["CONDA_ENV_TYPE"], variables["CONDA_ENV_SLUG"]) == ("service", "pytorch28")

    # A model drops any field that the service does not have.
    client = job._backend._client._jobs
    for each in request, oci.job("train.py", conda="oci://b@n/envs/mine").dry_run()["request"]:
        model = client.base_client.deserialize_response_data(
            json.dumps(each).encode(), "CreateJobDetails"
        )
        assert client.base_client.sanitize_for_serialization(model) == each


def test_a_git_repository_runs_at_its_ref_with_its_requirements(oci, write, project):
    write("repo/src/train.py", "import os; print('first', sorted(os.listdir()))")
    write("repo/requirements.txt", "numpy\nstepscope[oci]")  # met by the copy that the job brings
    commit(project / "repo")
    subprocess.run(["git", "tag", "v1"], cwd="repo", check=True)
    write("repo/src/train.py", "print('second')")
    commit(project / "repo")
    job = oci.job("src/train.py", git="repo", ref="v1").submit()
    log = "\n".join(job.logs())
    assert "first ['requirements.txt', 'src']" in log
    assert re.search(r"already satisfied: stepscope\S* in \S+/lib ", log)


def test_a_job_whose_upload_is_refused_is_deleted(oci, oci_jobs, write):
    oci_jobs.denied.add("create_artifact")
    with pytest.raises(NotFoundError, match="manage data-science-jobs"):
        oci.job(write("train.py")).submit()
    assert oci_jobs.jobs == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "project and compartment"),
        (OCI_PLACE | {"output": "runs/a"}, "needs an output"),
        (OCI_PLACE | {"output": "oci://b@n/a", "nodes": 2}, "one node"),
        (OCI_PLACE | {"block_storage_gb": 10}, "at least 50"),
    ],
)
def test_what_oci_cannot_run_is_refused_first(oci_jobs, write, options, message):
    with pytest.raises(ConfigError, match=message):
        stepscope.Job(write("train.py"), backend="oci", **options).dry_run()
