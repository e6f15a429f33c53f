from tests.compat.smdebug.jobs import no_sagemaker  # noqa: F401 (a fixture for every test here)
