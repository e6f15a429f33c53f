"""An fsspec driver, ``fake://``, for what needs a store that misbehaves but not a real SDK."""

import uuid
from typing import ClassVar

import fsspec


class FakeBucket:
    by_name: ClassVar[dict] = {}

    def __init__(self, name):
        self.uri = f"fake://{name}"
        self.objects = {}
        self.requests = []
        """Each as its verb, its key and the bytes that it moved."""
        self.failure = None
        """Called with each request's verb and key. It may raise, or take its time."""

    @classmethod
    def create(cls):
        name = uuid.uuid4().hex
        return cls.by_name.setdefault(name, cls(name))

    def moved(self, verb, part=""):
        return sum(size for each, key, size in self.requests if each == verb and part in key)

    def serve(self, verb, key):
        if failure := self.failure:
            failure(verb, key)


def unreachable(verb, key):
    raise ConnectionError("the store is down")


class _Driver(fsspec.AbstractFileSystem):
    protocol = "fake"

    def _begin(self, verb, path):
        name, _, key = self._strip_protocol(path).partition("/")
        bucket = FakeBucket.by_name[name]
        bucket.serve(verb, key)
        return bucket, name, key

    def find(self, path, **options):
        bucket, name, prefix = self._begin("LIST", path)
        bucket.requests.append(("LIST", prefix, 0))
        return {
            f"{name}/{key}": {"type": "file", "size": len(data), "etag": hash(data)}
            for key, data in bucket.objects.copy().items()
            if not prefix or key.startswith(f"{prefix}/")
        }

    def cat_file(self, path, start=None, end=None):
        bucket, _, key = self._begin("GET", path)
        if key not in bucket.objects:
            raise FileNotFoundError(path)
        data = bucket.objects[key][start:end]
        bucket.requests.append(("GET", key, len(data)))
        return data

    def pipe_file(self, path, value):
        bucket, _, key = self._begin("PUT", path)
        bucket.objects[key] = bytes(value)
        bucket.requests.append(("PUT", key, len(value)))


fsspec.register_implementation("fake", _Driver, clobber=True)
