"""Times voxtool beside its peers, checks the answers, and prints Markdown tables or JSON."""

import argparse
import compileall
import json
import os
import sys
from dataclasses import asdict
from importlib import import_module

import voxtool
from voxtool.backends.device import choose_device

SUITES = (
    "rulebook",
    "conv",
    "flexgemm",
    "groups",
    "sweep",
    "networks",
    "fixed",
    "layers",
    "frozen",
    "compiled",
    "training",
    "minkowski",
    "generated",
    "projects",
    "deployment",
    "batch",
    "storage",
    "datasets",
    "commands",
    "auto",
    "compiling",
    "startup",
    "reading",
    "scenes",
    "scaling",
    "frames",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(SUITES)} (default: rulebook)")
    parser.add_argument("--device", type=choose_device, default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the benchmark itself")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    names = [name for name in SUITES if name in sys.argv] or ["rulebook"]
    suites = [import_module(f"benchmarks.{name}") for name in names]
    for suite in suites:
        if hasattr(suite, "add_arguments"):
            suite.add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.suite) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")

    compileall.compile_dir(voxtool.__path__[0], quiet=2)  # As pip does. A checkout may have no bytecode.
    machine = f"{args.device.model or 'no GPU'}, {os.cpu_count()} CPU cores"
    progress = sys.stderr if args.json else sys.stdout
    print(f"Measured on: {machine}\n", file=progress)
    tables = []
    with args.device.current():
        for suite in suites:
            for table in suite.run(args):
                print(table.markdown(), file=progress, flush=True)
                tables.append(asdict(table))
    if args.json:
        print(json.dumps({"machine": machine, "tables": tables}, default=float))


if __name__ == "__main__":
    main()
