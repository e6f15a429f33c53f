import pytest

from stepscope.errors import NotFoundError, RefusedError, StorageError
from stepscope.storage.uris import open_store


@pytest.mark.parametrize("name", ["signature-forgery", "authentication", "NoSuchBucket"])
def test_the_name_of_a_run_is_not_taken_for_the_cause_of_a_failure(bucket, name):
    store = open_store(f"{bucket.uri}/{name}")
    with pytest.raises(NotFoundError):
        store.read("absent")

    def down(verb, key):
        raise ConnectionError(f'Could not connect to the endpoint URL: "http://127.0.0.1/{key}"')

    bucket.failure = down
    with pytest.raises(StorageError, match="Could not connect") as raised:
        store.write("a", [b""])
    assert not isinstance(raised.value, RefusedError)  # which would not be tried again


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SignatureDoesNotMatch for http://127.0.0.1/runs/a", "credentials"),
        ("<Error><Code>AuthenticationFailed</Code></Error>", "credentials"),
        ("<Code>NoSuchBucket</Code><Resource>/runs/a</Resource>", "bucket does not exist"),
    ],
)
def test_a_cause_beside_a_path_is_still_named(bucket, text, cause):
    def refuse(verb, key):
        raise OSError(text)

    bucket.failure = refuse
    with pytest.raises(RefusedError, match=cause):
        open_store(bucket.uri).scan()
