"""The role, the bucket and the TensorBoard application that an account has by default."""

import base64
import json
import re
from contextlib import suppress
from typing import Any

from stepscope.errors import ConfigError, NotFoundError, RefusedError, StepscopeError
from stepscope.storage.aws import Aws
from stepscope.storage.sagemaker import container_root

_FINDING_ROLE = "find a role for the job"


def role_arn(aws: Aws, role: str | None) -> str:
    """That of a role's name. With no name, the role of this notebook, or else of the caller."""
    if role:
        return role if role.startswith("arn:") else _look_up(aws, role)
    with suppress(StepscopeError, KeyError):
        return _notebook_role(aws, _notebook())
    caller = aws.call(_FINDING_ROLE, "sts", "get_caller_identity")["Arn"]
    if not (assumed := re.fullmatch(r"(.+):sts::(\d+):assumed-role/([^/]+)/.*", caller)):
        raise ConfigError(
            f"Cannot {_FINDING_ROLE}: {caller} is not one. Set the option role to a SageMaker "
            "execution role."
        )
    start, account, name = assumed.groups()
    try:
        return _look_up(aws, name)  # the caller's own ARN leaves out the role's path
    except RefusedError:
        path = "service-role/" if name.startswith("AmazonSageMaker-ExecutionRole") else ""
        return f"{start}:iam::{account}:role/{path}{name}"


def default_bucket(aws: Aws) -> str:
    account = aws.call("find the default bucket", "sts", "get_caller_identity")["Account"]
    return f"sagemaker-{aws.region}-{account}"


def make_default_bucket(aws: Aws, bucket: str) -> None:
    """Anyone can guess its name, so one that exists must belong to this account."""
    action, account = f"use the default bucket {bucket}", bucket.rpartition("-")[2]
    try:
        aws.call(action, "s3", "head_bucket", Bucket=bucket, ExpectedBucketOwner=account)
    except NotFoundError:
        place = {"CreateBucketConfiguration": {"LocationConstraint": aws.region}}
        options = {} if aws.region == "us-east-1" else place  # which refuses to be named
        aws.call(action, "s3", "create_bucket", Bucket=bucket, **options)
    except RefusedError as error:
        raise RefusedError(f"{error} Or the bucket belongs to another account.") from error


def tensorboard_url(aws: Aws, job: str, **who: str) -> str:
    """Direct in Studio, presigned if it is said for whom, and otherwise the console's."""
    path = "/tensorboard/default/data/plugin/sagemaker_data_manager/add_folder_or_job"
    path += f"?Redirect=True&Name={job}"
    studio = _notebook()
    if studio.get("DomainId") and studio.get("UserProfileName"):
        return f"https://{studio['DomainId']}.studio.{aws.region}.sagemaker.aws{path}"
    if who:
        reply = aws.call("presign a URL", "sagemaker", "create_presigned_domain_url", **who)
        state = base64.b64encode(path.encode()).decode()
        return f"{reply['AuthorizedUrl']}&redirect=TensorBoard&state={state}"
    console = f"https://{aws.region}.console.aws.amazon.com/sagemaker/home?region={aws.region}"
    return f"{console}#/tensor-board-landing/{job}"


def _notebook() -> dict[str, Any]:
    """What Studio or a notebook instance says about itself. Elsewhere, nothing."""
    with suppress(OSError, ValueError):
        return dict(json.loads((container_root() / "metadata/resource-metadata.json").read_bytes()))
    return {}


def _notebook_role(aws: Aws, notebook: dict[str, Any]) -> str:
    def describe(what: str, **request: str) -> Any:
        return aws.call(_FINDING_ROLE, "sagemaker", f"describe_{what}", **request)

    if role := notebook.get("ExecutionRoleArn"):
        return str(role)
    if not (domain := notebook.get("DomainId")):
        instance = describe("notebook_instance", NotebookInstanceName=notebook["ResourceName"])
        return str(instance["RoleArn"])
    user = describe("user_profile", DomainId=domain, UserProfileName=notebook["UserProfileName"])
    role = user.get("UserSettings", {}).get("ExecutionRole")
    return str(role or describe("domain", DomainId=domain)["DefaultUserSettings"]["ExecutionRole"])


def _look_up(aws: Aws, role: str) -> str:
    return str(aws.call(f"find the role {role}", "iam", "get_role", RoleName=role)["Role"]["Arn"])
