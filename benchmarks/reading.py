"""`read_scalars` beside TensorBoard's Rust loader, with checksums on and sampling off.

Each reads 20 local runs of 10 tags in a new process. The CPU time is that of all threads, after
Python's imports, which are shown apart. The memory is the whole process's peak.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from tensorboard_data_server import server_binary

from stepscope import SummaryWriter

RUNS, TAGS = 20, 10
OURS = """
import sys, time
began = time.process_time()
from stepscope import read_scalars
imported = time.process_time()
points = len(read_scalars(sys.argv[1]))
print(time.process_time() - imported, imported - began, points, flush=True)
input()
"""


def generate(logdir, steps):
    with SummaryWriter(logdir / "0") as writer:
        for step in range(steps):
            for tag in range(TAGS):
                writer.add_scalar(f"metrics/{tag}", step / 7, step)
    # Other writers make one file, however long the run.
    segments = sorted((logdir / "0").iterdir())
    data = b"".join(map(Path.read_bytes, segments))
    for segment in segments:
        segment.unlink()
    (first := logdir / "0" / "events.out.tfevents.1.host").write_bytes(data)
    for run in range(1, RUNS):
        (logdir / str(run)).mkdir()
        os.link(first, logdir / str(run) / first.name)


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def ours(logdir, points):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OURS, logdir], text=True, **pipes) as process:
        seconds, imports, read = map(float, process.stdout.readline().split())
        memory = peak_megabytes(process)
        process.communicate("\n")
    if read != points:
        raise SystemExit(f"{read:,.0f} of {points:,} points were read.")
    return seconds, memory, imports


def theirs(logdir):
    command = [server_binary(), f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--verbose"]
    command += ["--reload=once", "--checksum", "--samples-per-plugin=scalars=all"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            next(line for line in process.stderr if "Finished load cycle" in line)
            return sum(psutil.Process(process.pid).cpu_times()[:2]), peak_megabytes(process)
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{'points':>11}{'stepscope':>21}{'Rust loader':>21}   ratio   imports")
    for steps in args.steps:
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), steps)
            points = RUNS * TAGS * steps
            rounds = [(*ours(folder, points), *theirs(folder)) for _ in range(args.repeats)]
        seconds, memory, imports, *peer = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{points:11,}{seconds:9.2f} s{memory:7,.0f} MB{peer[0]:9.2f} s{peer[1]:7,.0f} MB"
            f"{peer[0] / seconds:7.1f}x{imports:8.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
