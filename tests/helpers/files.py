"""Locates the tests' files, and reads reports."""

import csv
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
PROGRAMS = ROOT / "tests" / "programs"
UPSTREAM = ROOT / ".venv" / "upstream"


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def status_of(row):
    return (row["Forward Test Success"] + row["Backward Test Success"]).strip()
