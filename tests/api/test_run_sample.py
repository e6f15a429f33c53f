"""A large run is started from a few of its files, with the answer that all of them would give."""

import math
import multiprocessing
import os
import random
import time

import pytest

import stepscope
from stepscope.api import attempts
from stepscope.api.attempts import next_attempt
from stepscope.api.outboxes import recover_spools
from stepscope.errors import NewerFormatError, StorageError
from stepscope.formats import layout, tfevents
from stepscope.formats.process import this_process
from stepscope.frameworks.ranks import Rank
from stepscope.storage import local, prefixes, retries
from stepscope.storage.local import LocalStore
from stepscope.storage.spool import Spool
from tests.fake_bucket import PagedBucket
from tests.wide_runs import preempted, writer_files, writer_name

pytestmark = pytest.mark.slow

WIDE = 64


def decide(bucket, rank, world_size=WIDE, step=None):
    return next_attempt(PagedBucket(bucket), Rank(rank, world_size), step, resume=True)


def decide_from_all(bucket, rank, world_size=WIDE, step=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attempts, "_FEW_READS", math.inf)
        patch.setattr(prefixes, "_FEW_FILES", 10**9)
        return decide(bucket, rank, world_size, step)


def count_requests(bucket):
    """Unlike ``bucket.requests``, this includes those for what is not there."""
    requests = []
    bucket.failure = lambda verb, key: requests.append((verb, key))
    return requests


def put(folder, files):
    for path, data in files.items():
        LocalStore(folder).write(path, [data])


@pytest.mark.parametrize("age", [30, 3000])
@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("rank", [0, 700])
def test_a_restart_of_1024_ranks_takes_few_requests(bucket, rank, joins, age):
    peers = [each for each in range(1024) if each != rank][-1000:]
    bucket.objects = preempted(4, 1024, at=time.time() - age)
    if joins:
        shared = {"first_step": 400, "follows": {writer_name(3, 0): time.time() - age}}
        for peer in peers:
            bucket.objects |= writer_files(4, peer, 1024, at=time.time(), **shared)
    requests = count_requests(bucket)
    found = decide(bucket, rank, 1024)
    assert (found.number, found.first_step, found.has_peers) == (4, 400, joins)
    assert list(found.follows) == [writer_name(3, 0)]
    assert len(requests) <= 17  # and two writes follow


def test_more_attempts_take_no_more_requests(bucket):
    counts = []
    for count in 3, 60:
        bucket.objects = preempted(count, WIDE, at=time.time() - 30)
        requests = count_requests(bucket)
        assert decide(bucket, 7)[:2] == (count, 100 * count)
        counts.append(len(requests))
    assert counts[0] == counts[1]


def test_a_folder_is_not_walked_whole(tmp_path, monkeypatch):
    put(tmp_path, preempted(12, WIDE, at=time.time() - 3000))
    visited, scandir = [], os.scandir
    monkeypatch.setattr(local.os, "scandir", lambda path: visited.append(path) or scandir(path))
    assert next_attempt(LocalStore(tmp_path), Rank(7, WIDE), None, True)[:2] == (12, 1200)
    assert len(visited) < 12 * WIDE / 5


def launch(bucket, rng, world_size, at):
    """Ranks arrive in any order, each as the whole run tells it. Then the launch ends somehow.

    Returns its first step, if rank 0 came to record that.
    """
    ending = rng.choice(["finished", "failed", "running", "running", "early"])
    step = rng.choice([None, None, None, 0])
    ranks = rng.sample(range(world_size), world_size)
    ranks = ranks[: rng.randint(1, world_size)] if ending == "early" else ranks
    opened = decide_from_all(bucket, ranks[0], world_size, step)
    steps = 0 if ending == "early" else rng.choice([0, 5, 40])
    logged = range(opened.first_step, opened.first_step + steps)
    lag = rng.randint(0, steps) if ending == "running" else 0
    fields = {
        "first_step": opened.first_step,
        "last_step": logged[-1 - lag] if lag < steps else None,
        "follows": opened.follows,
        "status": "running" if ending == "early" else ending,
        "ranks": rng.choice(["one", "all"]),
    }
    for rank in ranks:
        segments = [logged[:3], logged[3:], ()] if not rank or fields["ranks"] == "all" else ()
        files = writer_files(opened.number, rank, world_size, at=at, segments=segments, **fields)
        bucket.objects |= files
    return opened.first_step if 0 in ranks else None


def essentials(attempt):
    return attempt.number, attempt.first_step, attempt.follows, attempt.has_peers


@pytest.mark.parametrize("seed", range(40))
def test_every_rank_decides_as_it_would_from_the_whole_run(bucket, monkeypatch, seed):
    rng, now = random.Random(seed), time.time()
    monkeypatch.setattr("psutil.Process.create_time", lambda _: now)
    monkeypatch.setattr(attempts, "_FEW_READS", 0)
    monkeypatch.setattr(prefixes, "_FEW_FILES", 1)
    world_size, began = rng.choice([1, 6, 12]), 0
    for left in reversed(range(rng.randint(1, 6))):
        world_size = rng.choice([world_size] * 5 + [4, 9])
        first_step = launch(bucket, rng, world_size, now - 300 - 1000 * left)
        began = began if first_step is None else first_step
    bucket.objects |= {"stepscope/index/0001-a": b"", "stepscope/rank-0-0001": b""}
    world_size, agreed = rng.choice([world_size] * 3 + [10]), set()
    past = bucket.objects.copy()
    for rank in rng.sample(range(world_size), world_size):
        found, whole = (each(bucket, rank, world_size) for each in (decide, decide_from_all))
        # After an attempt that ended with no step, the whole run goes by older manifests that lag.
        whole = whole._replace(first_step=max(whole.first_step, began))
        assert essentials(found) == essentials(whole)
        agreed.add(found[:2])
        fields = {"first_step": found.first_step, "follows": found.follows, "started": now}
        bucket.objects |= writer_files(found.number, rank, world_size, at=now, **fields)
    bucket.objects = past
    agreed |= {decide(bucket, rank, world_size)[:2] for rank in range(world_size)}
    assert len(agreed) == 1


def test_a_ranks_own_progress_does_not_move_its_first_step(bucket):
    at = time.time() - 3000
    for rank in range(WIDE):
        bucket.objects |= writer_files(0, rank, WIDE, at=at, last_step=50 + (rank == 7))
    assert {decide(bucket, rank).first_step for rank in (0, 7, 8)} == {51}


@pytest.mark.parametrize("logger", [48, WIDE - 1])
def test_a_pipeline_resumes_after_the_stage_that_logged(bucket, logger):
    for rank in range(WIDE):
        last = 50 if rank == logger else None
        bucket.objects |= writer_files(0, rank, WIDE, at=1e9, last_step=last, ranks="all")
    assert decide(bucket, 3).first_step == 51


def test_attempts_that_logged_nothing_pass_on_the_step(bucket):
    bucket.objects = preempted(1, WIDE, at=1e9)
    for attempt in range(1, 9):
        for rank in range(1, WIDE):
            fields = {"first_step": 100, "follows": {writer_name(attempt - 1, 1): None}}
            bucket.objects |= writer_files(attempt, rank, WIDE, at=1e9 + 1000 * attempt, **fields)
    found = decide(bucket, 0)
    assert (found.number, found.first_step, found.earlier_step) == (9, 100, 99)


def test_a_rival_is_seen_across_many_restarts(bucket, monkeypatch):
    now, process = time.time(), this_process() | {"pid": os.getppid()}
    monkeypatch.setattr("stepscope.formats.process._SAME_BIRTH", math.inf)
    rival = {"follows": {}, "process": process, "last_active": now, "last_step": 5000}
    bucket.objects = preempted(9, WIDE, at=now - 300)
    bucket.objects = {path: data for path, data in bucket.objects.items() if "0000-" not in path}
    bucket.objects |= writer_files(0, 0, WIDE, at=now, started=now - 20_000, **rival)
    for attempt in range(1, 9):
        follows = {writer_name(0, 0): now - 19_000, writer_name(attempt - 1, 0): now - 19_000}
        at = now - 300 - 1000 * (8 - attempt)
        bucket.objects |= writer_files(attempt, 0, WIDE, at=at, follows=follows, first_step=800)
    found = decide(bucket, 0)
    assert essentials(found) == essentials(decide_from_all(bucket, 0))
    assert found.rival.process == process
    assert list(found.follows) == [writer_name(0, 0), writer_name(8, 0)]


def test_an_attempt_copied_from_another_run_is_not_taken_to_follow_this_one(bucket):
    bucket.objects = preempted(2, WIDE, at=1e9)
    for rank in range(WIDE):
        bucket.objects |= writer_files(2, rank, WIDE, at=2e8, follows={"0001-00000000": None})
    found = decide(bucket, 5)
    assert found.follows == decide_from_all(bucket, 5).follows
    assert list(found.follows) == [writer_name(1, 0), writer_name(2, 0)]


@pytest.mark.parametrize(("dead", "new"), [(range(40), [30, 50]), (range(20, 40), range(30, 60))])
def test_a_launch_that_was_replaced_is_not_joined_while_it_still_seems_alive(bucket, dead, new):
    now = time.time()
    bucket.objects = preempted(2, WIDE, at=now - 20, present=dead)
    for rank in new:
        fields = {"first_step": 200, "started": now, "follows": {writer_name(2, dead[0]): now - 14}}
        bucket.objects |= writer_files(3, rank, WIDE, at=now, **fields)
    assert decide(bucket, 63)[:2] == decide_from_all(bucket, 63)[:2] == (3, 200)


@pytest.mark.parametrize("how", [decide, decide_from_all])
@pytest.mark.parametrize("founder", [0, 3, 11])
def test_a_launch_whose_ranks_were_nearly_all_latecomers_is_followed_as_one(bucket, how, founder):
    """A launch died when one rank had begun. The others of the next launch joined that one."""
    now = time.time()
    bucket.objects = writer_files(0, founder, 12, at=now - 540, started=now - 540, follows={})
    for rank in range(12):
        attempt, follows = (1, {writer_name(0, founder): now - 540}) if rank == founder else (0, {})
        fields = {"started": now - 520, "last_step": 9, "follows": follows, "launch": 1}
        bucket.objects |= writer_files(attempt, rank, 12, at=now - 20, **fields)
    bucket.objects |= {f"events.out.tfevents.{n}.host": tfevents.header() for n in range(20)}
    for rank in range(12):
        found = how(bucket, rank, 12)
        assert (*found[:2], list(found.follows)) == (2, 10, [writer_name(1, founder, 1)])


def test_a_slow_rank_joins_the_first_of_the_attempts_that_its_peers_have_recorded(bucket):
    now = time.time()
    bucket.objects = preempted(2, WIDE, at=now - 3000)
    for attempt in 2, 3, 4:
        for rank in range(WIDE - 1):
            fields = {"follows": {writer_name(attempt - 1, 0): None}, "process": {"pid": rank}}
            bucket.objects |= writer_files(attempt, rank, WIDE, at=now, status="finished", **fields)
    assert decide(bucket, WIDE - 1).number == decide_from_all(bucket, WIDE - 1).number == 2


def test_peers_with_a_slow_clock_are_joined(bucket, monkeypatch):
    now = time.time()
    monkeypatch.setattr("psutil.Process.create_time", lambda _: now)
    bucket.objects = preempted(2, WIDE, at=now - 400, present=range(9))
    assert not decide(bucket, 20).has_peers
    bucket.dates = {path: now for path in bucket.objects if "/0002-" in path}
    assert decide(bucket, 20).has_peers


def test_a_damaged_manifest_gives_way_to_the_next_rank_and_a_newer_one_is_refused(bucket):
    bucket.objects = preempted(2, WIDE, at=1e9)
    path = layout.manifest_path(writer_name(1, 0))
    bucket.objects[path] = b"{"
    found = decide(bucket, 5)
    assert (found.number, list(found.follows)) == (2, [writer_name(1, 1)])
    bucket.objects[path] = b'{"format_version": 99}'
    with pytest.raises(NewerFormatError):
        decide(bucket, 5)


def tell_place(uri, environment, replies):
    from stepscope.frameworks.ranks import this_rank
    from stepscope.storage.uris import open_store

    os.environ.update(environment)
    found = next_attempt(open_store(uri), this_rank(), None, resume=True)
    replies.put((found.number, found.employer and found.employer.rank, bool(found.parent)))


@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (1, 37, False)),
        ({"RANK": "0", "WORLD_SIZE": "1"}, (1, 37, False)),
        ({"RANK": "0", "WORLD_SIZE": "2"}, (2, None, True)),
    ],
    ids=["worker", "worker_with_no_rank", "launched_job"],
)
def test_a_child_finds_the_one_rank_in_many_that_started_it(
    tmp_path, monkeypatch, scheme, environment, expected
):
    peers = [rank for rank in range(WIDE) if rank != 37]
    put(tmp_path, preempted(1, WIDE, at=time.time() - 10, present=peers))
    monkeypatch.setenv("RANK", "37")
    monkeypatch.setenv("WORLD_SIZE", str(WIDE))
    context, uri = multiprocessing.get_context("spawn"), f"{scheme}{tmp_path}"
    replies = context.Queue()
    with stepscope.start(uri, resume=True):
        child = context.Process(target=tell_place, args=[uri, environment, replies])
        child.start()
        child.join()
    assert replies.get(timeout=1) == expected


def test_another_tools_large_run_is_resumed_after_its_last_step(bucket):
    for step in range(300):
        events = tfevents.scalar(step, 1e9 + step, "loss", 1.0)
        bucket.objects[f"events.out.tfevents.{10**9 + step}.host"] = tfevents.header() + events
    assert decide(bucket, 0, 1)[:2] == (0, 300)


def test_a_server_that_refuses_the_delimiter_is_listed_whole_and_an_outage_is_not(
    bucket, monkeypatch
):
    def refuse(verb, key):
        if key.endswith("*-"):
            raise OSError(message)

    monkeypatch.setattr(retries, "PAUSES", ())
    bucket.objects, bucket.failure = preempted(3, WIDE, at=1e9), refuse
    message = "InvalidArgument: the delimiter is not supported"
    assert decide(bucket, 5)[:2] == (3, 300)
    message = "SlowDown"
    with pytest.raises(StorageError, match="SlowDown"):
        decide(bucket, 5)


def test_a_spool_is_delivered_to_a_large_run_only_if_its_writer_is_there(bucket):
    bucket.objects, tables = preempted(9, WIDE, at=1e9), {}
    for attempt in 8, 9:
        spool = Spool.create(bucket.uri)
        tables[attempt] = layout.tables_path(writer_name(attempt, 5), 1)
        put(spool.files, writer_files(attempt, 5, WIDE, at=1e9) | {tables[attempt]: b"rows"})
        spool.mark_started()
        spool.release()
    recover_spools(PagedBucket(bucket))
    assert [path in bucket.objects for path in tables.values()] == [True, False]
    assert sum(verb == "LIST" for verb, *_ in bucket.requests) == 3
