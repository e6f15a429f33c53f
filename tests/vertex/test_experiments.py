"""Instances and experiments, the errors of setting up, and Google's own packages."""

import datetime
import inspect
import ipaddress
import os
import threading

import pytest

from stepscope import StepscopeError, vertex
from stepscope.compat.cloud_accelerator_diagnostics import tensorboard, uploader
from stepscope.storage import retries
from stepscope.vertex import service, uploading
from tests.helpers import cli, run_script
from tests.vertex.events import append, image, line, scalars

pytestmark = pytest.mark.cloud

REGION = ("my-project", "us-central1")


@pytest.mark.parametrize("fail_every", [0, 3, 4, 5])
def test_instances_and_experiments_are_created_once(cloud, fail_every):
    cloud.fake.fail_every, names = fail_every, ["a", "b", "c", "d", "Team B"]
    ids = [vertex.create_instance(*REGION, name) for name in names]
    urls = [vertex.create_experiment(*REGION, "Team B", name) for name in names]
    assert [vertex.create_instance(*REGION, name) for name in names] == ids
    assert [vertex.create_experiment(*REGION, ids[-1], name) for name in names] == urls
    for kind in "tensorboards", "experiments":
        assert [each.display_name for each in cloud.fake.named(kind)] == names
    assert urls[0] == (
        "https://us-central1.tensorboard.googleusercontent.com/experiment/"
        f"projects+4711+locations+us-central1+tensorboards+{ids[-1]}+experiments+a"
    )


def test_creating_an_instance_waits_for_its_operation(cloud):
    cloud.fake.creates_slowly = True
    made = vertex.create_instance(*REGION, "team")
    assert [each.name.rpartition("/")[2] for each in cloud.fake.named("tensorboards")] == [made]


def test_a_service_that_never_answers_does_not_hang_the_start(cloud, monkeypatch):
    monkeypatch.setattr(retries, "CONTACT_TIMEOUT", 0.2)
    done = threading.Event()
    cloud.fake.failure = lambda *_: done.wait(500)
    try:
        with pytest.raises(StepscopeError, match="there was no answer"):
            vertex.create_instance(*REGION, "team")
    finally:
        done.set()


def test_a_mistyped_id_or_name_creates_nothing(cloud):
    with pytest.raises(StepscopeError, match="no TensorBoard instance '123'"):
        vertex.create_experiment(*REGION, "123", "exp")
    with pytest.raises(StepscopeError, match="1 to 128 characters"):
        vertex.create_experiment(*REGION, "team", "")
    assert cloud.fake.resources == {}


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        (
            ("PERMISSION_DENIED", "No.", "SERVICE_DISABLED"),
            "is disabled.*gcloud services enable aiplatform.googleapis.com --project my-project",
        ),
        (
            ("PERMISSION_DENIED", "Permission 'aiplatform.tensorboards.list' denied on resource"),
            "lacks a role.*aiplatform.tensorboards.list.*--role roles/aiplatform.user",
        ),
        (("PERMISSION_DENIED", "No.", "BILLING_DISABLED"), "Link a billing account"),
        (("PERMISSION_DENIED", "No.", "ACCESS_TOKEN_SCOPE_INSUFFICIENT"), "access scopes"),
        (("UNAUTHENTICATED", "No."), "gcloud auth application-default login"),
        (("INVALID_ARGUMENT", "Location us-central1 is not supported."), "not available in the"),
    ],
)
def test_a_refusal_names_its_cause_and_fix_and_is_not_retried(cloud, failure, answer, fix):
    asked = []

    def refuse(method, request):
        asked.append(method)
        raise failure(*answer)

    cloud.fake.failure = refuse
    with pytest.raises(StepscopeError, match=fix):
        vertex.create_instance(*REGION, "team")
    assert len(asked) == 1


@pytest.mark.parametrize("given", [None, 12345])
@pytest.mark.parametrize("kind", ["project", "location", "instance", "experiment"])
def test_a_name_that_is_not_text_is_refused(cloud, kind, given):
    names = dict(zip(["project", "location", "instance", "experiment"], cloud.place, strict=True))
    with pytest.raises(ValueError, match=f"The {kind} must be given as text"):
        vertex.create_experiment(**names | {kind: given})
    assert not cloud.fake.named("tensorboards")


def test_a_wrong_region_or_project_is_named(cloud, tmp_path):
    result = cli("sync", tmp_path, "vertex://my-project/mars-north1/team/exp")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "not available in the region mars-north1" in result.stderr
    with pytest.raises(StepscopeError, match=r"project cannot be used.*typo"):
        vertex.create_instance("typo", "us-central1", "team")


def test_missing_credentials_are_named(cloud, tmp_path, monkeypatch):
    address = os.environ["STEPSCOPE_VERTEX_EMULATOR_HOST"]
    monkeypatch.delenv("STEPSCOPE_VERTEX_EMULATOR_HOST")
    monkeypatch.setattr(service, "endpoint", lambda location: address)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    with pytest.raises(StepscopeError, match=r"credentials are missing.*missing.json"):
        vertex.create_instance(*REGION, "team")


def test_a_single_pass_raises_if_it_cannot_finish(cloud, failure, tmp_path, monkeypatch):
    def over_quota(method, request):
        if "Write" in method:
            raise failure("RESOURCE_EXHAUSTED", "Too many writes.")

    monkeypatch.setattr(uploading, "PATIENCE", 0.2)
    append(tmp_path, *scalars(range(3)), image(0))
    cloud.fake.failure, cloud.fake.blob_prefix = over_quota, ""
    with pytest.raises(StepscopeError, match="quota is used up"):
        cloud.upload(tmp_path)
    cloud.fake.failure = None
    with pytest.raises(StepscopeError, match="the TensorBoard instance has no bucket"):
        cloud.upload(tmp_path)
    assert cloud.values() == line(range(3))


def test_the_diagnostics_workflow_needs_only_its_import_changed(cloud, tmp_path):
    place = {"project": "my-project", "location": "us-central1", "tensorboard_name": "team"}
    instance = tensorboard.create_instance(**place)
    same, url = tensorboard.create_experiment(**place, experiment_name="exp")
    assert same == instance == cloud.fake.named("tensorboards")[0].name.rpartition("/")[2]
    assert url.endswith(f"+tensorboards+{instance}+experiments+exp")
    for name in "a", "b":
        logdir = str(tmp_path / name)
        started = uploader.start_upload_to_tensorboard(
            **place, experiment_name="exp", logdir=logdir
        )
        assert started is None
        append(tmp_path / name, *scalars(range(3), name))
    uploader.stop_upload_to_tensorboard()
    assert cloud.values("a") == cloud.values("b") == line(range(3))
    assert uploader.stop_upload_to_tensorboard() is None
    order = ["project", "location", "experiment_name", "tensorboard_name", "logdir"]
    assert [*inspect.signature(uploader.start_upload_to_tensorboard).parameters] == order
    assert [*inspect.signature(tensorboard.create_experiment).parameters] == order[:4]


def test_the_diagnostics_functions_log_their_failures(cloud, failure, tmp_path, caplog):
    uploader.start_upload_to_tensorboard(*REGION, "exp", "team", tmp_path)
    tensorboard.create_instance(*REGION, "team")
    uploader.start_upload_to_tensorboard(*REGION, "exp", "team", tmp_path)
    assert len(cloud.fake.resources) == 1
    cloud.fake.failure = failure("PERMISSION_DENIED", "No.", "SERVICE_DISABLED")
    assert tensorboard.create_instance(*REGION, "team") is None
    assert tensorboard.create_experiment(*REGION, "exp", "team") == (None, None)
    causes = ["no TensorBoard instance", "no experiment 'exp'", "is disabled", "is disabled"]
    assert all(cause in said for cause, said in zip(causes, caplog.messages, strict=True))


def self_signed(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=fake")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(Encoding.PEM))
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), path.read_bytes()


def test_the_callers_active_run_outlives_an_upload(cloud, tmp_path, monkeypatch):
    """Over TLS, by the path that reaches the live service."""
    from tests.vertex.fake import Metadata, serve

    code = """
        import sys, google.auth, google.auth.credentials, stepscope
        from google.cloud import aiplatform

        address, logdir, project, location, *rest = sys.argv[1:]
        anonymous = google.auth.credentials.AnonymousCredentials()
        google.auth.default = lambda *_, **__: (anonymous, project)
        stepscope.vertex.service.endpoint = lambda location: address
        loopback = {"api_endpoint": address, "api_transport": "grpc"}
        aiplatform.init(project=project, location=location, credentials=anonymous, **loopback)
        aiplatform.init(experiment="mine", experiment_tensorboard=False, **loopback)
        aiplatform.start_run("one")
        with stepscope.vertex.upload(logdir, project, location, *rest):
            aiplatform.log_params({"during": 1})
        aiplatform.log_params({"after": 2})
    """
    metadata, roots = Metadata(), tmp_path / "roots.pem"
    server, address = serve(cloud.fake, metadata, certificate=self_signed(roots))
    monkeypatch.delenv("STEPSCOPE_VERTEX_EMULATOR_HOST")
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(roots))
    append(tmp_path, *scalars(range(3)))
    result = run_script(code, address, tmp_path, *cloud.place)
    server.stop(0)
    assert (result.returncode, cloud.values()) == (0, line(range(3))), result.stderr
    (run,) = (each for name, each in metadata.contexts.items() if name.endswith("/mine-one"))
    assert dict(run.metadata["_params"]) == {"during": 1, "after": 2}
