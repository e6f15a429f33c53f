"""Vertex AI TensorBoard: instances, experiments, and uploading a logdir to one.

with stepscope.vertex.upload("runs", "my-project", "us-central1", "team", "bert") as upload:
    print(upload.url)
    train()
"""

from contextlib import closing

from stepscope.storage.uris import Uri
from stepscope.vertex import names
from stepscope.vertex.experiments import open_experiment, open_instance
from stepscope.vertex.report import Skipped
from stepscope.vertex.service import Service
from stepscope.vertex.uploading import Upload

__all__ = ["Skipped", "Upload", "create_experiment", "create_instance", "upload"]


def create_instance(project: str, location: str, instance: str) -> str:
    """The id of the TensorBoard instance of this name, which is created if there is none."""
    with closing(Service(project, location)) as service:
        return names.id_in(open_instance(service, instance).name)


def create_experiment(project: str, location: str, instance: str, experiment: str) -> str:
    """The URL of the experiment of this name. It and its instance are created if missing."""
    with closing(Service(project, location)) as service:
        return open_experiment(service, instance, experiment).url


def upload(
    logdir: Uri, project: str, location: str, instance: str, experiment: str, *, follow: bool = True
) -> Upload:
    """Send an experiment what it lacks of a logdir. It and its instance are created if missing.

    The upload goes on in the background until it is closed, or its ``with`` block or the process
    ends. With ``follow=False`` it makes one pass before it returns, and raises if that fails.
    """
    return Upload(logdir, project, location, instance, experiment, follow=follow)
