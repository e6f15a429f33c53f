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
