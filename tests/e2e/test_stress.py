"""Runs short, seeded forms of the server's stress tests in `benchmarks/`."""

import re
import sys

import pytest
from helpers.files import ROOT
from helpers.processes import run

pytestmark = pytest.mark.e2e


def run_benchmark(name, *options):
    """Return the output of a benchmark, which must exit with status 0."""
    done = run(sys.executable, ROOT / "benchmarks" / name, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def fuzz_output():
    return run_benchmark("fuzz.py", "--random", "--runs", 10_000, "--seed", 0)


def test_the_parsers_refuse_what_they_cannot_read(fuzz_output):
    valid_calls = int(re.search(r"(\d+) of 10000 inputs were valid calls", fuzz_output)[1])
    assert 200 < valid_calls < 5000


def test_malformed_bodies_harm_neither_the_server_nor_another_client(fuzz_output):
    assert re.search(r"the server logged 0 faults of its own, .* stopped with status 0", fuzz_output)
    assert re.search(r"the correct client: ([1-9]\d*) of \1 checked", fuzz_output)


def test_many_clients_lose_no_call():
    assert "320 calls: 0 lost" in run_benchmark("many_clients.py", "--clients", 32, "--calls", 320, "--once")


def test_outages_change_no_row():
    output = run_benchmark("outages.py", "--faults", 4, "--calls", 40, "--devices", "cpu", "--tls", "--seed", 6)
    assert output.count("': 1") == 4, "one fault of each kind"
