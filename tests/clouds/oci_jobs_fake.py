"""OCI Data Science jobs and their log search on loopback. It unpacks each artifact and runs it."""

import io
import json
import re
import sys
import threading
import time
import uuid
import zipfile
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

from tests.clouds.containers import Container, Throttle, container_env
from tests.clouds.oci_fake import OciServer, SignedHandler, error

LAG = 1.0
"""Seconds until a line can be found."""
LARGEST_RESULT = 600


class OciJobsFake(OciServer):
    def __init__(self, folder, storage):
        super().__init__(None, storage.public_key, _Handler)
        self.env = storage.env | {"STEPSCOPE_OCI_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        self.folder, self.throttle = folder, Throttle(every=25)
        self.jobs, self.artifacts, self.runs, self.containers = {}, {}, {}, {}
        self.condas = {None: sys.executable}
        """The Python of each slug."""
        self.denied = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self):
        for container in self.containers.values():
            container.stop(grace=0)
        self.shutdown()
        super().server_close()

    def create_job(self, body):
        job = json.loads(body) | {"id": _ocid("datasciencejob")}
        self.jobs[job["id"]] = job
        return job

    def create_artifact(self, body, job):
        self.artifacts[job] = zipfile.ZipFile(io.BytesIO(body))

    def get_job(self, body, job):
        return self.jobs[job]

    def delete_job(self, body, job):
        del self.jobs[job]

    def create_run(self, body):
        run = json.loads(body) | {"id": _ocid("datasciencejobrun"), "timeAccepted": _now()}
        run["lifecycleState"] = "ACCEPTED"
        if logs := self.jobs[run["jobId"]].get("jobLogConfigurationDetails"):
            run["logDetails"] = {"logId": _ocid("log")} | logs
        self.runs[run["id"]] = run
        threading.Thread(target=self._run, args=[run], daemon=True).start()
        return dict(run)

    def get_run(self, body, run):
        return dict(self.runs[run])

    def cancel_run(self, body, run):
        if self.runs[run]["lifecycleState"] not in ("ACCEPTED", "IN_PROGRESS"):
            return error(409, "IncorrectState", "The job run cannot be canceled")
        self.runs[run]["lifecycleState"] = "CANCELING"
        return None

    def search(self, body, limit="100", page="0"):
        asked = json.loads(body)
        start, end = (datetime.fromisoformat(asked[key]) for key in ("timeStart", "timeEnd"))
        query = r"""search "(.+)" \| where source = '\*(.+)' \| sort by datetime asc"""
        log, source = re.fullmatch(query, asked["searchQuery"]).groups()
        run = self.runs[source]
        if int(limit) > 1000 or not timedelta() < end - start <= timedelta(days=14):
            return error(400, "InvalidParameter", "The limit or the time range is not allowed")
        assert log == "{compartmentId}/{logGroupId}/{logId}".format(**run, **run["logDetails"])
        lines = list(self.containers[source].lines) if source in self.containers else []
        found = [
            {"id": f"{source}-{number}", "time": _now(when), "data": {"message": text}}
            for number, (when, text) in enumerate(lines)
            if start.timestamp() <= when <= min(end.timestamp(), time.time() - LAG)
        ]
        stop = int(page) + int(limit)
        results = [{"data": {"logContent": each}} for each in found[int(page) : stop]]
        if len(results) > LARGEST_RESULT:
            return error(400, "InvalidParameter", "The search result is too large")
        headers = {"opc-next-page": str(stop)} if found[stop:] else {}
        return 200, json.dumps({"results": results}).encode(), headers

    def _run(self, run):
        home = self.folder / run["id"]
        self.artifacts[run["jobId"]].extractall(home / "artifact")
        given = self.jobs[run["jobId"]]["jobConfigurationDetails"]["environmentVariables"]
        env = container_env(home) | self.env | given | {"JOB_RUN_OCID": run["id"]}
        command = [self.condas[env.get("CONDA_ENV_SLUG")], f"artifact/{env['JOB_RUN_ENTRYPOINT']}"]
        container = self.containers[run["id"]] = Container(command, env, home)
        run["timeStarted"] = _now()
        if run["lifecycleState"] == "ACCEPTED":
            run["lifecycleState"] = "IN_PROGRESS"
        while container.exit_code is None and run["lifecycleState"] != "CANCELING":
            time.sleep(0.1)
        container.stop()
        state = "FAILED" if container.exit_code else "SUCCEEDED"
        if run["lifecycleState"] == "CANCELING":
            state = "CANCELED"
        elif code := container.exit_code:
            run["lifecycleDetails"] = f"Job run artifact execution failed with exit code {code}."
        run.update(timeFinished=_now(), lifecycleState=state)


class _Handler(SignedHandler):
    ROUTES = (
        ("POST /20190101/jobs", "create_job"),
        ("POST /20190101/jobs/([^/]+)/artifact", "create_artifact"),
        ("GET /20190101/jobs/([^/]+)", "get_job"),
        ("DELETE /20190101/jobs/([^/]+)", "delete_job"),
        ("POST /20190101/jobRuns", "create_run"),
        ("GET /20190101/jobRuns/([^/]+)", "get_run"),
        ("POST /20190101/jobRuns/([^/]+)/actions/cancelJobRun", "cancel_run"),
        ("POST /20190909/search", "search"),
    )

    def route(self, body):
        url, fake = urlsplit(self.path), self.server
        if not self.is_signed():
            return error(401, "NotAuthenticated", "The signature was not accepted")
        if fake.throttle.refuses():
            return error(429, "TooManyRequests", "Too many requests for the tenant")
        for pattern, name in self.ROUTES:
            found = re.fullmatch(pattern, f"{self.command} {url.path}")
            known = found and {*found.groups()} <= {*fake.jobs, *fake.runs}
            if known and name not in fake.denied:
                reply = getattr(fake, name)(body, *found.groups(), **dict(parse_qsl(url.query)))
                return reply if isinstance(reply, tuple) else (200, reply or b"", {})
        return error(404, "NotAuthorizedOrNotFound", "Authorization failed or resource not found")


def _ocid(kind):
    return f"ocid1.{kind}.oc1.iad.{uuid.uuid4().hex}"


def _now(when=None):
    return datetime.fromtimestamp(when or time.time(), UTC).isoformat(timespec="milliseconds")
