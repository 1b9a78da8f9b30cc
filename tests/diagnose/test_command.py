"""`msprobe-lite diagnose`, from the command line to its report. benchmarks/diagnoses.py tries many more cases."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from helpers import processes
from helpers.pages import page_data

pytestmark = pytest.mark.e2e
PORTS = [sys.executable, str(Path(__file__).parents[1] / "programs" / "ports.py")]
# Inference needs no optimizer, whose import of the compiler would double the time of each run.
SERVING = """
import itertools, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LeakyReLU(), torch.nn.Linear(8, 8))
with torch.no_grad():
    for step in itertools.count():
        if "--late" in sys.argv and step == 3:
            model[1].forward = lambda x: x.relu() * 2
        if "--nan" in sys.argv and step == 3:
            model[1].forward = lambda x: x.sqrt()
        model(torch.randn(16, 8))
"""


# Autocast rounds this mask to -inf, so a fully masked row is zero. In fp32, it is the mean of all values.
PADDED = """
import torch
class Attention(torch.nn.Linear):
    def forward(self, x):
        mask = torch.zeros(8, 8).masked_fill(torch.arange(8)[:, None] < 3, torch.finfo().min)
        return torch.nn.functional.scaled_dot_product_attention(x, x, super().forward(x) + 1, mask)
model = torch.nn.Sequential(Attention(8, 8), torch.nn.Linear(8, 8))
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
    while True:
        model(torch.randn(2, 2, 8, 8))
"""


def diagnose(folder, *arguments):
    """Return the exit status, what was printed, and the findings of the report."""
    done = processes.run(sys.executable, "-m", "msprobe_lite", "diagnose", "--out", folder, *arguments)
    report = processes.run(sys.executable, "-m", "msprobe_lite", "report", folder, "--format", "json").stdout
    return done.returncode, done.stderr, json.loads(report or "{}").get("findings")


def test_a_kernel_that_ignores_strides_is_the_first_finding(tmp_path):
    status, text, findings = diagnose(tmp_path, "--", *PORTS, "ignored_strides")
    first = findings[0]
    assert (status, first["operator"], first["worst_call"]["module"]) == (1, "Diagnosis.layout", "suspect"), text
    assert (
        "suspect (Suspect): Ports.scale_rows is given a tensor of shape (24, 16) with the strides" in first["message"]
    )
    screen = next(tmp_path.glob("diagnosis_*/diagnosis.txt")).read_text()
    assert screen in text and all(
        f"\n  {label} " in screen for label in ("where", "evidence", "ruled out", "next step")
    )
    page = page_data(next(tmp_path.glob("diagnosis_*/diagnosis.html")).read_text())
    assert page["headline"] in screen and page["sections"]["evidence"][0] in screen
    assert text.index("more runs apply") < text.index("run 3 of 4")


def test_an_endless_port_is_compared_with_its_original_and_with_a_stored_run(tmp_path):
    (script := tmp_path / "serve.py").write_text(SERVING)
    original = [sys.executable, str(script)]
    status, text, findings = diagnose(good := tmp_path / "good", "--steps", 6, "--", *original)
    assert (status, findings) == (0, []) and "found no cause (3 runs of 6 steps)" in text, text

    flags = ["--steps", 6, "--against", shlex.join(original)]
    status, text, findings = diagnose(tmp_path / "port", *flags, "--", *original, "--late")
    where = findings[0]["worst_call"]
    assert (status, findings[0]["operator"], where["module"], where["step"]) == (1, "Diagnosis.original", "1", 3), text

    status, text, _ = diagnose(tmp_path / "stored", "--steps", 6, "--against", good, "--", *original, "--late")
    assert status == 1 and "record the original with `msprobe-lite run --steps 0,3`" in text, text


def test_fully_masked_rows_are_no_loss_of_precision(tmp_path):
    status, text, _ = diagnose(tmp_path, "--steps", "3", "--", sys.executable, "-c", PADDED)
    assert status == 0 and "with zeros in fully masked rows: 3 steps" in text, text


def test_the_cause_of_a_late_nan_reaches_the_report_and_the_exit_status(tmp_path):
    (script := tmp_path / "serve.py").write_text(SERVING)
    status, text, findings = diagnose(tmp_path / "out", "--steps", 6, "--", sys.executable, script, "--nan")
    where = findings[0]["worst_call"]
    assert (status, findings[0]["operator"], where["module"], where["step"]) == (1, "Diagnosis.non_finite", "1", 3), (
        text
    )
    assert "the cause is a NaN" in text and len([*tmp_path.glob("out/*.sqlite")]) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--against", "no_such_folder", "--", "true"], "is neither a folder with a run, nor a command"),
        (["--", "no_such_program"], "cannot run no_such_program"),
        (["--", sys.executable, "-c", "import no_such_module"], "| ModuleNotFoundError: No module named"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_reason(arguments, words, tmp_path):
    done = processes.run("msprobe-lite", "diagnose", "--out", tmp_path, *arguments)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr.rpartition("| ")[2]
