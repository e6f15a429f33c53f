"""What a rule does in AWS when its condition is met: stop a SageMaker job, or send a message."""

import json
import os
from importlib import import_module
from typing import Any

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.errors import describe
from stepscope.notices import notify

TOPIC = "SMDebugRules"

_NEEDS = {"stoptraining": "training_job_prefix", "email": "endpoint", "sms": "endpoint"}


class Actions:
    """They are taken once. A rule with none never loads boto3."""

    def __init__(self, action_str: str, rule_name: str) -> None:
        self._rule_name, self._topic, self._is_done = rule_name, None, False
        actions = _parse(action_str)
        self._prefixes = [target for name, target in actions if name == "stoptraining"]
        self._sagemaker = _client("sagemaker") if self._prefixes else None
        if recipients := [each for each in actions if each[0] != "stoptraining"]:
            # Now, as an address gets nothing until its owner has confirmed it.
            self._sns = _client("sns")
            self._topic = self._sns.create_topic(Name=TOPIC)["TopicArn"]
            for protocol, endpoint in recipients:
                self._sns.subscribe(TopicArn=self._topic, Protocol=protocol, Endpoint=endpoint)

    def invoke(self, message: str) -> None:
        if self._is_done:
            return
        self._is_done = True
        tasks = [(self._stop, prefix) for prefix in self._prefixes]
        for task, argument in [(self._publish, message)] * bool(self._topic) + tasks:
            try:
                task(argument)
            except Exception as error:
                notify(f"an action of the rule {self._rule_name} failed: {describe(error)}")

    def _publish(self, message: str) -> None:
        subject = f"{TOPIC}: {self._rule_name}"[:99]
        self._sns.publish(TopicArn=self._topic, Subject=subject, Message=message)

    def _stop(self, prefix: str) -> None:
        sagemaker: Any = self._sagemaker
        pages = sagemaker.get_paginator("list_training_jobs").paginate(
            NameContains=prefix, StatusEquals="InProgress"
        )
        names = (job["TrainingJobName"] for page in pages for job in page["TrainingJobSummaries"])
        running = [name for name in names if name.startswith(prefix)]
        if len(running) != 1:
            raise LookupError(
                f"{len(running)} running jobs begin with {prefix!r}, so none was stopped"
            )
        sagemaker.stop_training_job(TrainingJobName=running[0])


def _parse(action_str: str) -> list[tuple[str, str]]:
    try:
        given = json.loads(action_str) if action_str.strip() else []
        actions = []
        for each in given if isinstance(given, list) else [given]:
            fields = {key.lower(): value for key, value in each.items()}
            name = fields["name"].lower()
            if not (target := fields[_NEEDS[name]]):
                raise ValueError(f"{_NEEDS[name]} is empty")
            actions.append((name, str(target)))
    except (AttributeError, KeyError, ValueError) as error:
        raise SMDebugValueError(
            f"Cannot use the actions {action_str!r} ({describe(error)}). Each has a name and one "
            f"more key: {', '.join(f'{name} has {key}' for name, key in _NEEDS.items())}."
        ) from None
    return actions


def _client(service: str) -> Any:
    return import_module("boto3").client(service, region_name=os.environ.get("AWS_REGION"))
