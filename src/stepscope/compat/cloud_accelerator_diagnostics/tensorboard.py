"""Creating Vertex AI TensorBoard instances and experiments."""

from stepscope import vertex
from stepscope.compat.cloud_accelerator_diagnostics._failures import logged


def create_instance(project: str, location: str, tensorboard_name: str) -> str | None:
    """The id of the instance of this name, which is created if there is none."""
    with logged():
        return vertex.create_instance(project, location, tensorboard_name)
    return None


def create_experiment(
    project: str, location: str, experiment_name: str, tensorboard_name: str
) -> tuple[str, str] | tuple[None, None]:
    """The instance's id and the experiment's URL. Either is created if it is missing."""
    with logged():
        instance = vertex.create_instance(project, location, tensorboard_name)
        return instance, vertex.create_experiment(project, location, instance, experiment_name)
    return None, None
