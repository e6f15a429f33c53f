import uuid
from contextlib import ExitStack
from functools import cache

import fsspec.config
import pytest

from tests.clouds import services


@pytest.fixture(scope="session")
def start_service(tmp_path_factory):
    services.require_isolation()
    with ExitStack() as running:
        yield cache(
            lambda name: running.enter_context(
                getattr(services, name)(tmp_path_factory.mktemp(name))
            )
        )


@pytest.fixture
def use_service(start_service, monkeypatch):
    def use(name):
        service = start_service(name)
        for variable, value in service.env.items():
            monkeypatch.setenv(variable, value)
        fsspec.config.set_conf_env(conf := {})  # it is otherwise read only at import
        for protocol, options in conf.items():
            monkeypatch.setitem(fsspec.config.conf, protocol, options)
        return service

    return use


@pytest.fixture(params=["s3", "gs", "az", "oci"])
def service(request, use_service):
    return use_service(request.param)


@pytest.fixture
def uri(service):
    """A place of this test's own."""
    return f"{service.uri}/{uuid.uuid4().hex}"


@pytest.fixture
def sagemaker(use_service, monkeypatch, tmp_path_factory):
    """A SageMaker that runs its jobs, with the bucket ``runs``. boto3 is pointed at it."""
    storage, folder = use_service("s3"), tmp_path_factory.mktemp("sagemaker")
    from tests.clouds.sagemaker_fake import SageMakerFake

    with SageMakerFake(folder, storage.env) as fake:
        for variable, value in (fake.env | {"SAGEMAKER_BASE_DIR": str(folder)}).items():
            monkeypatch.setenv(variable, value)
        yield fake


@pytest.fixture
def oci_jobs(use_service, monkeypatch, tmp_path_factory):
    """An OCI Data Science that runs its jobs, with the bucket ``runs@tenant``."""
    storage = use_service("oci")
    from tests.clouds.oci_jobs_fake import OciJobsFake

    with OciJobsFake(tmp_path_factory.mktemp("oci-jobs"), storage) as fake:
        for variable, value in fake.env.items():
            monkeypatch.setenv(variable, value)
        yield fake
