"""The one part of the build that pyproject.toml cannot state: an optional, stable-ABI extension."""

from setuptools import Extension, setup

scanner = Extension(
    "stepscope.formats._scan",
    ["src/stepscope/formats/_scan.c"],
    optional=True,  # with no compiler, events are read through protobuf
    py_limited_api=True,
)
setup(ext_modules=[scanner], options={"bdist_wheel": {"py_limited_api": "cp311"}})
