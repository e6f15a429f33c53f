"""The CPU time of saving every weight and gradient at every step, against the plain step.

It is measured as in `watch_overhead`, and then every tensor is checked to be in the run.
"""

import argparse
import os
import statistics

from benchmarks.watch_overhead import ALLOCATOR, measure

TARGET = 3.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="mlp-540k")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(ALLOCATOR)
    pairs = [measure(args.workload, args.steps, save_all=True) for _ in range(args.repeats)]
    plain, saving = (statistics.median(each) * 1e3 for each in zip(*pairs, strict=True))
    ratios = [saving / plain for plain, saving in pairs]
    print(
        f"{args.workload}: {plain:.2f} ms plain, {saving:.2f} ms saving: "
        f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f}; "
        f"the target is {TARGET:g})"
    )


if __name__ == "__main__":
    main()
