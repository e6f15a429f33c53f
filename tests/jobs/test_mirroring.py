from stepscope.jobs.inside.mirroring import mirroring
from stepscope.storage.uris import open_store
from tests.fake_bucket import unreachable
from tests.helpers import wait_until


def test_new_files_arrive_while_the_job_runs_and_after_an_outage(
    write, bucket, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("STEPSCOPE_UPLOAD_INTERVAL", "0.05")
    failed = []

    def down(verb, key):
        failed.append(key)
        unreachable(verb, key)

    write("train.py")
    with mirroring(tmp_path, [], open_store(bucket.uri)):
        write("first.pt", "1")
        wait_until(lambda: bucket.objects.get("first.pt") == b"1")
        bucket.failure = down
        write("second.pt", "2")
        wait_until(lambda: len(failed) > 2)
        bucket.failure = None
        wait_until(lambda: "second.pt" in bucket.objects)
        write("last.pt", "3")
    assert bucket.objects == {"first.pt": b"1", "second.pt": b"2", "last.pt": b"3"}
    assert capsys.readouterr().err.count("the store is down") == 1
