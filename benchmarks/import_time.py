"""The CPU time of importing stepscope, beside torch's TensorBoard writer."""

import statistics
import subprocess
import sys

REPEATS = 7
CASES = {
    "import stepscope": ("", "import stepscope"),
    "start and watch, after torch": (
        "import torch",
        "import stepscope.api.recording, stepscope.frameworks.torch.watcher",
    ),
    "torch's SummaryWriter, after torch": ("import torch", "import torch.utils.tensorboard"),
}


def measure(before, statement):
    lines = ["from time import process_time as now", before, "began = now()", statement]
    code = "\n".join([*lines, "print(now() - began)"])
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main():
    for name, case in CASES.items():
        median = statistics.median(measure(*case) for _ in range(REPEATS))
        print(f"{name:38}{median * 1e3:7.1f} ms", flush=True)


if __name__ == "__main__":
    main()
