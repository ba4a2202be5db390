"""Run the GPU tests and benchmarks within eight minutes, and write their results to a folder."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 465
BENCHMARKS = [f"bench/test_{name}.py" for name in ("accelerator", "warm", "stratified", "ops", "episodes")]


def stages(device, output, sanitizer):
    """Return each stage's command and its share of the time. What a stage leaves goes to the later ones."""
    pytest = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"]
    tests = [*pytest, "tests/gpu/test_hardware.py", "tests/gpu/test_paths.py", "tests/ops", "-k", "gpu"]
    if sanitizer:
        return {sanitizer: (["compute-sanitizer", "--tool", sanitizer, "--error-exitcode", "1", *tests], 1)}
    return {
        "doctor": ([sys.executable, "-m", "fastproto", "doctor"], 1),
        "tests": (tests, 3),
        "benchmarks": ([*pytest, *BENCHMARKS, "--device", device, "--figures", str(output / "figures.json")], 4),
    }


def run(commands, output, seconds):
    """Return how each stage ended. One that runs out of time is interrupted, so that pytest still reports."""
    deadline, shares, outcomes = time.monotonic() + seconds, sum(share for _, share in commands.values()), {}
    for name, (command, share) in commands.items():
        start = time.monotonic()
        limit = max(1, (deadline - start) * share / shares)
        with (output / f"{name}.log").open("w") as log:
            limited = ["timeout", "--signal=INT", "--kill-after=5", f"{limit:.1f}", *command]
            status = subprocess.run(limited, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT).returncode
        outcome = {0: "passed", 124: "out of time", 137: "killed", -9: "killed"}.get(status, "failed")
        outcomes[name], shares = {"outcome": outcome, "seconds": round(time.monotonic() - start)}, shares - share
        print(f"{name}: {outcome} after {outcomes[name]['seconds']} s; see {log.name}", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="(default: gpu-results)")
    parser.add_argument("--device", default="cuda", help="cpu rehearses by emulation (default: cuda)")
    parser.add_argument("--sanitizer", choices=("memcheck", "racecheck"), help="run only the tests, under this tool")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu rehearses without one")
    output = arguments.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    card = "none" if arguments.device == "cpu" else torch.cuda.get_device_name()
    outcomes = run(stages(arguments.device, output, arguments.sanitizer), output, SECONDS)
    summary = {"gpu": card, "torch": torch.__version__, "stages": outcomes}
    (output / f"{arguments.sanitizer or 'results'}.json").write_text(json.dumps(summary, indent=1) + "\n")
    return int(any(stage["outcome"] != "passed" for stage in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
