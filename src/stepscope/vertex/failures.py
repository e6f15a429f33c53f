"""Turning the service's errors into messages that name the cause and the fix."""

import re

from stepscope.errors import RefusedError, StorageError, describe

_DISABLED = re.compile(r"SERVICE_DISABLED|API has not been used in project|it is disabled")
_NO_BILLING = re.compile(r"BILLING_DISABLED|requires billing")
_NO_PROJECT = re.compile(r"CONSUMER_INVALID|USER_PROJECT_DENIED")
_NO_REGION = re.compile(
    r"LOCATION_POLICY|(?:unsupported|invalid) (?:region|location)|"
    r"\b(?:location|region) \S+ is not (?:found|supported|available)",
    re.I,
)
# gRPC reports a token that cannot be renewed as if the service were down.
_NO_CREDENTIALS = re.compile(r"DefaultCredentialsError|invalid_grant|Reauthentication is needed")


class RejectedError(RefusedError):
    """The service will never take what this one request holds."""

    def __init__(self, message: str, detail: str) -> None:
        super().__init__(message)
        self.detail = detail


class ExistsError(RefusedError):
    """Another upload, or a try whose answer was lost, has created it already."""


def explain(error: Exception, action: str, project: str, location: str) -> StorageError:
    """A ``RefusedError``, unless trying again may help."""
    status = getattr(getattr(error, "grpc_status_code", None), "name", None)
    detail = str(getattr(error, "message", None) or describe(error))
    text = f"{getattr(error, 'reason', None)} {detail}"
    detail = detail.partition("\n")[0][:240].rstrip(". ")

    def refused(why: str) -> RefusedError:
        return RefusedError(f"Cannot {action}: {why}")

    if _DISABLED.search(text):
        return refused(
            f"the Vertex AI API is disabled in the project {project}. Enable it: "
            f"gcloud services enable aiplatform.googleapis.com --project {project}"
        )
    if _NO_BILLING.search(text):
        return refused(f"the project {project} has no billing. Link a billing account to it.")
    if _NO_PROJECT.search(text):
        return refused(f"the project cannot be used ({detail}). Check its id, and the credentials.")
    if status == "UNIMPLEMENTED" or _NO_REGION.search(text):
        return refused(
            f"Vertex AI TensorBoard is not available in the region {location} ({detail}). Use one "
            "from https://cloud.google.com/vertex-ai/docs/general/locations, such as us-central1."
        )
    if status == "UNAUTHENTICATED" or _NO_CREDENTIALS.search(text):
        return refused(
            f"Google's credentials are missing or were refused ({detail}). Run 'gcloud auth "
            "application-default login', or set GOOGLE_APPLICATION_CREDENTIALS."
        )
    if "ACCESS_TOKEN_SCOPE_INSUFFICIENT" in text:
        return refused("this machine's access scopes leave out Vertex AI. Give it cloud-platform.")
    if status == "PERMISSION_DENIED":
        return refused(
            f"the account lacks a role ({detail}). Grant it Vertex AI User: gcloud projects "
            f"add-iam-policy-binding {project} --member MEMBER --role roles/aiplatform.user"
        )
    if status == "ALREADY_EXISTS" or (status == "INVALID_ARGUMENT" and "already exist" in text):
        return ExistsError(f"Cannot {action}: {detail}.")
    if status in ("INVALID_ARGUMENT", "OUT_OF_RANGE"):
        return RejectedError(f"Cannot {action}: {detail}.", detail)
    if status in ("NOT_FOUND", "FAILED_PRECONDITION"):
        return refused(f"{detail}.")
    why = "its quota is used up" if status == "RESOURCE_EXHAUSTED" else "it is not answering"
    return StorageError(f"Cannot {action} on Vertex AI: {why} ({detail}).")
