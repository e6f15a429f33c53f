"""The framework module of a training image, which chooses how the toolkit starts the program."""

from sagemaker_training import entry_point, environment, runner


def main():
    env = environment.Environment()
    uses_torchrun = env.additional_framework_parameters.get("sagemaker_torch_distributed_enabled")
    entry_point.run(
        env.module_dir,
        env.user_entry_point,
        env.to_cmd_args(),
        env.to_env_vars(),
        capture_error=True,
        runner_type=runner.TorchDistributedRunnerType
        if uses_torchrun
        else runner.ProcessRunnerType,
    )
