"""Uploading a logdir to a Vertex AI TensorBoard experiment, in the background."""

from stepscope.compat.cloud_accelerator_diagnostics._failures import logged
from stepscope.storage.uris import Uri
from stepscope.vertex import Upload

_running: list[Upload] = []


def start_upload_to_tensorboard(
    project: str, location: str, experiment_name: str, tensorboard_name: str, logdir: Uri
) -> None:
    """Follow a logdir until stopped. The instance and the experiment must exist."""
    with logged():
        place = project, location, tensorboard_name, experiment_name
        _running.append(Upload(logdir, *place, follow=True, create=False))


def stop_upload_to_tensorboard() -> None:
    """Send the rest of every upload that was started here, and stop them."""
    while _running:
        _running.pop().close()
