"""Runs megatron-core and DeepSpeed with and without msprobe_lite, healthy and with a fault, and checks the reports.

    pip install --no-deps --target stacks --requirement benchmarks/training_jobs/requirements.txt
    PYTHONPATH=stacks python benchmarks/training.py [--quick] [--device cuda] [PATTERN...]

It exits with 1 if a trial fails. Ranks talk over the loopback interface only.
"""

import argparse
import csv
import fnmatch
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

JOBS = Path(__file__).parent / "training_jobs"
TOOL = [sys.executable, "-m", "msprobe_lite"]
PIPELINE, INTERLEAVED = "--pipeline 2", "--pipeline 2 --chunks 2"


class Trial(NamedTuple):
    name: str
    flags: str
    # Of a faulty run: the only operator that may be named, its rank, and a pattern for all of its modules.
    operator: str = ""
    rank: int = 1
    modules: str = "*"
    steps: int = 12

    @property
    def job(self):
        return [
            sys.executable,
            JOBS / f"{self.name.split()[0]}_gpt.py",
            "--steps",
            str(self.steps),
            *self.flags.split(),
        ]


# F05 is in layer_norm's forward pass. F14 and F07 are in the backward pass; from step 2 on, only windows can find them.
NORM, SOFTMAX, MM = "Aten.native_layer_norm", "Aten._softmax_backward_data", "Aten.mm"
ON_CPU = [
    Trial("megatron tensor", "--tensor 2"),
    Trial("megatron tensor, fault", "--tensor 2 --fault F05", NORM, modules="decoder.*layernorm", steps=2),
    Trial("megatron pipeline", PIPELINE),
    Trial("megatron pipeline, fault", f"{PIPELINE} --fault F05", NORM, modules="decoder.[lf][ai]*[23l][._]*", steps=2),
    Trial(
        "megatron pipeline, late fault",
        f"{PIPELINE} --fault F14 --fault-rank 0 --fault-from 2",
        SOFTMAX,
        0,
        "decoder.layers.[01].*",
    ),
    Trial("megatron pipeline, wrong receive", f"{PIPELINE} --fault recv", "C10d.recv_", steps=2),
    Trial("megatron pipeline, fp16 and recompute", f"{PIPELINE} --dtype fp16 --recompute"),
    Trial("megatron interleaved", INTERLEAVED),
    Trial("megatron interleaved, overlapped", f"{INTERLEAVED} --overlap"),
    Trial("megatron interleaved, attach", f"{INTERLEAVED} --attach"),
    Trial(
        "megatron interleaved, late fault",
        f"{INTERLEAVED} --fault F14 --fault-from 2",
        SOFTMAX,
        1,
        "decoder.layers.[13].*",
    ),
    Trial("megatron data, overlapped", "--overlap"),
    Trial("megatron data, plain optimizer", "--plain-optimizer --dtype fp32"),
    Trial("megatron experts", "--experts 4"),
    Trial("megatron tensor and pipeline", f"--ranks 4 --tensor 2 {INTERLEAVED}"),
    *(
        trial
        for stage in (1, 2, 3)
        for trial in (
            Trial(f"deepspeed zero {stage}", f"--zero {stage}"),
            Trial(f"deepspeed zero {stage}, fp16", f"--zero {stage} --dtype fp16"),
            Trial(
                f"deepspeed zero {stage}, fault", f"--zero {stage} --fault F05", NORM, modules="blocks.?.norm", steps=2
            ),
        )
    ),
    Trial("deepspeed zero 3, attach", "--zero 3 --attach"),
    Trial("deepspeed zero 3, late fault", "--zero 3 --dtype fp32 --fault F07 --fault-from 2", MM),
    Trial("deepspeed zero 2, wrong all-reduce", "--zero 2 --fault F21", "C10d.*", steps=2),
    Trial("deepspeed pipeline", "--zero 1 --pipeline"),
]
QUICK = [
    Trial("megatron interleaved", INTERLEAVED, steps=3),
    Trial("megatron interleaved, fault", f"{INTERLEAVED} --fault F14", SOFTMAX, 1, "decoder.layers.[13].*", 1),
    Trial("deepspeed zero 3", "--zero 3", steps=3),
    Trial("deepspeed zero 2, fault", "--zero 2 --fault F05", NORM, modules="blocks.?.norm", steps=1),
]
ONE_GPU = "--device cuda --ranks 1"
ON_GPU = [
    Trial("megatron bf16", f"{ONE_GPU} --overlap"),
    Trial("megatron fp16 and recompute", f"{ONE_GPU} --dtype fp16 --recompute"),
    Trial("megatron fault", f"{ONE_GPU} --fault F05", NORM, 0, "decoder.*layernorm", 2),
    Trial("megatron late fault", f"{ONE_GPU} --fault F14 --fault-from 2", SOFTMAX, 0, "decoder.layers.*"),
]


def output_of(command, statuses=(0,)):
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment)
    if done.returncode not in statuses or "Traceback" in done.stderr:
        raise AssertionError(f"the job failed:\n{done.stderr[-3000:]}")
    return done.stdout


def digests(output):
    return sorted(re.findall(r"digest of rank.*", output))


def check(trial, folder):
    """Run a trial, and return what it has shown. Raises AssertionError if that is not what it should."""
    is_attached = trial.job[-1] == "--attach"
    checked = output_of(
        [*trial.job, folder] if is_attached else [*TOOL, "run", "--out", folder, "--", *trial.job], (0, 1, 2)
    )
    report = json.loads(output_of([*TOOL, "report", folder, "--format", "json"], (0, 1, 2)))
    findings = [each for each in report["findings"] if each["status"] != "SKIP"]
    details = "\n".join(str(each) for each in (report["headline"], *report["gaps"], *findings))
    assert not report["gaps"], details
    assert report["tally"]["steps"] == trial.steps, f"{report['tally']['steps']} steps were counted"
    return (
        check_fault(trial, findings, details)
        if trial.operator
        else check_healthy(trial, folder, report, checked, details)
    )


def check_healthy(trial, folder, report, output, details):
    warnings = [each["message"] for each in report["findings"] if each["status"] == "Warning"]
    # While the loss scale is too high, gradients really overflow.
    assert all("fp16" in trial.flags and "finite inputs become" in each for each in warnings), details
    assert report["outcome"] == "clean", details
    plain = digests(output_of([each for each in trial.job if each != "--attach"]))
    assert plain and digests(output) == plain, f"the results differ: {digests(output)} and {plain}"
    rows = [row for path in Path(folder).glob("*_result_*.csv") for row in csv.reader(path.open(encoding="utf-8"))]
    received = sum(row[0].startswith("C10d.recv_") and "pass" in row for row in rows)
    assert received or "--pipeline" not in trial.flags, "no receive was checked"
    skipped = plain[0].rpartition(", ")[2]
    return f"clean, bit-identical, {trial.steps} steps ({skipped}), {report['checked']:,} calls, {received} receives"


def check_fault(trial, findings, details):
    errors = [each for each in findings if each["status"] == "error"]
    assert errors and all(fnmatch.fnmatch(each["operator"], trial.operator) for each in errors), details
    assert {rank["rank"] for each in errors for rank in each["ranks"]} == {trial.rank}, details
    modules = sorted({place["module"] for each in errors for place in each["places"]})
    assert all(fnmatch.fnmatch(module, trial.modules) for module in modules), modules
    first = min(step for each in errors for step in each["steps"])
    return f"named {errors[0]['operator']} on rank {trial.rank} from step {first}, in {modules[0] or 'no module'}"


def run(trial):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            has_passed, text = True, check(trial, folder)
        except AssertionError as error:
            has_passed, text = False, f"FAILED: {error}"
    print(f"{trial.name:40} {time.monotonic() - began:4.0f} s  {text}", flush=True)
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=[""], help="run the trials whose names contain one of these")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="run two short trials of each stack")
    parser.add_argument("--jobs", type=int, default=1, help="how many trials run at a time")
    args = parser.parse_args()
    trials = ON_GPU if args.device == "cuda" else QUICK if args.quick else ON_CPU
    if not (trials := [trial for trial in trials if any(each in trial.name for each in args.patterns)]):
        parser.error("no trial has such a name")
    with ThreadPoolExecutor(args.jobs) as pool:
        sys.exit(not all(list(pool.map(run, trials))))


if __name__ == "__main__":
    main()
