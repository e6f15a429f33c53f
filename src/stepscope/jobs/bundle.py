"""A job's folder as an archive: the user's files, the launcher and this copy of stepscope."""

import io
import re
import tarfile
import time
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import stepscope
from stepscope.errors import StorageError
from stepscope.jobs.base import Launch
from stepscope.jobs.spec import LAUNCHER, Spec
from stepscope.storage.buckets import BUCKETS
from stepscope.storage.local import reason

PACKAGE = Path(stepscope.__file__).parent

_FOR_COMMANDS = ("fastapi", "typer", "uvicorn")
_PORTABLE = (".py", ".typed", ".css", ".html", ".js", ".svg")  # the C scanner is optional


def needs(spec: Spec) -> list[str]:
    """What stepscope itself imports in this job."""
    extras = {"", "notebook"} if spec.entry.endswith(".ipynb") else {""}
    if not spec.is_managed and (bucket := BUCKETS.get((spec.output or "").partition("://")[0])):
        extras.add(bucket.extra)
    declared = (
        re.fullmatch(r"([\w-]+>=[\d.]+)(?:; extra == \W(\w+)\W)?", line)
        for line in metadata.requires("stepscope") or ()
    )
    wanted = (each[1] for each in declared if each and (each[2] or "") in extras)
    return [each for each in wanted if not each.startswith(_FOR_COMMANDS)]


def launcher_files(spec: Spec) -> dict[str, Path | bytes]:
    return {LAUNCHER: PACKAGE / "jobs" / "inside" / "bootstrap.py", "job.json": spec.encode()}


def as_zip(launch: Launch) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data, mode in _contents(launch):
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100000 | mode) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def as_tar(launch: Launch) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        for name, data, mode in _contents(launch):
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(data), mode, int(time.time())
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _contents(launch: Launch) -> Iterator[tuple[str, bytes, int]]:
    launch.spec.needs = needs(launch.spec)
    for name, file in (launch.files | launcher_files(launch.spec) | _this_copy()).items():
        if isinstance(file, bytes):
            yield name, file, 0o644
            continue
        try:
            yield name, file.read_bytes(), 0o755 if file.stat().st_mode & 0o100 else 0o644
        except OSError as error:
            raise StorageError(f"Cannot send {file}: {reason(error)}.") from None


def _this_copy() -> dict[str, Path | bytes]:
    """With its metadata, so that pip takes a requirement of stepscope to be met."""
    paths = sorted(path for path in PACKAGE.rglob("*") if path.suffix in _PORTABLE)
    installed = metadata.distribution("stepscope")
    about = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    return {
        **{f"lib/{path.relative_to(PACKAGE.parent).as_posix()}": path for path in paths},
        f"lib/stepscope-{installed.version}.dist-info/METADATA": about.encode(),
    }
