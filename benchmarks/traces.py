"""Summarising a generated PyTorch trace, beside only parsing it with `json.load`.

Each runs in a new process. The CPU time is taken after Python's imports, and the memory is the
whole process's peak. `json.load` is given only the traces that it can hold.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LARGEST_FOR_PEER = 200
MEASURE = """
import json, sys, time
from pathlib import Path
{imports}
began = time.process_time()
{work}
peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
print(time.process_time() - began, peak * 1024 / 1e6, answer)
"""
OURS = MEASURE.format(
    imports="from stepscope import read_trace",
    work="trace = read_trace(sys.argv[1]); trace.kernels(); trace.operators()\n"
    "answer = trace.breakdown().compute_us",
)
THEIRS = MEASURE.format(imports="", work="answer = len(json.load(open(sys.argv[1])))")
KERNEL_US = 12


def launch(index, with_args):
    """An operator within an operator, its call into CUDA, the kernel, and the flow to it."""
    ts = 4458676416431.397 + index * 40
    host, gpu = {"pid": 4321, "tid": 4321}, {"pid": 0, "tid": 7}
    shapes = {"External id": index, "Input Dims": [[64, 512], [512, 512]], "Sequence number": 7}
    grid = {"correlation": index, "stream": 7, "grid": [8, 1, 1], "block": [128, 1, 1]}
    kernel = f"void at::native::vectorized_elementwise_kernel<4, Functor{index % 500}<float>>"
    for category, name, lane, start, duration, args in (
        ("cpu_op", f"aten::outer{index % 100}", host, 0, 30.5, shapes),
        ("cpu_op", f"aten::inner{index % 200}", host, 2, 20.25, shapes),
        ("cuda_runtime", "cudaLaunchKernel", host, 5, 8.125, {"correlation": index}),
        ("kernel", kernel, gpu, 15, KERNEL_US, grid),
    ):
        span = {"ph": "X", "cat": category, "name": name, **lane, "ts": ts + start, "dur": duration}
        yield span | {"args": args} if with_args else span
    if with_args:
        for phase, lane, start in (("s", host, 5), ("f", gpu, 15)):
            yield {"ph": phase, "id": index, **lane, "ts": ts + start, "cat": "ac2g"}


def generate(path, megabytes, with_args):
    """Returns the number of kernels."""
    with path.open("w") as file:
        size = file.write('{"traceEvents": [{"ph": "i", "ts": 0}')
        kernels = 0
        while size < megabytes * 1e6:
            size += file.write(",\n" + json.dumps(list(launch(kernels, with_args)))[1:-1])
            kernels += 1
        file.write("]}")
    return kernels


def measure(code, path):
    done = subprocess.run([sys.executable, "-c", code, path], stdout=subprocess.PIPE, check=True)
    return list(map(float, done.stdout.split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bare", action="store_true", help="no args or flows, so more spans")
    args = parser.parse_args()
    print(f"{'MB':>6}{'spans':>12}{'stepscope':>21}{'json.load':>21}   ratio")
    for megabytes in args.megabytes:
        programs = [OURS, THEIRS] if megabytes <= LARGEST_FOR_PEER else [OURS]
        with tempfile.TemporaryDirectory() as folder:
            kernels = generate(path := Path(folder, "trace.json"), megabytes, not args.bare)
            rounds = [
                [figure for code in programs for figure in measure(code, path)]
                for _ in range(args.repeats)
            ]
        seconds, memory, compute, *peer = map(statistics.median, zip(*rounds, strict=True))
        if compute != kernels * KERNEL_US:
            raise SystemExit(f"Compute is {compute:,} us, and should be {kernels * KERNEL_US:,}.")
        line = f"{megabytes:6,}{4 * kernels:12,}{seconds:9.2f} s{memory:7,.0f} MB"
        if peer:
            line += f"{peer[0]:9.2f} s{peer[1]:7,.0f} MB{seconds / peer[0]:7.1f}x"
        print(line, flush=True)


if __name__ == "__main__":
    main()
