"""Is each fault of the catalogue blamed on its operator, and on no other?

python benchmarks/faults.py --device cuda --check-on cpu
"""

import argparse
from collections import Counter, defaultdict

import torch
from harness import capturing, start_worker, verdicts

from msprobe_lite.operators.names import bare_name
from msprobe_lite.testing import FAULTS, inject


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check-on", default="cpu")
    options = parser.parse_args()
    start_worker()
    right = Counter()
    for name, fault in FAULTS.items():
        torch.manual_seed(0)
        with inject(name), capturing(sample_all=True) as calls:
            fault.workload(options.device)
        blamed, message = defaultdict(set), ""
        for call in calls:
            result, wrong = verdicts(call, options.check_on)
            message = message or (result.message if wrong["ours"] else "")
            for checker in filter(wrong.get, wrong):
                blamed[checker].add(bare_name(call.op))
        marks = {checker: bool(blamed[checker]) and blamed[checker] <= fault.operators for checker in wrong}
        right.update(checker for checker, mark in marks.items() if mark)
        print(name, marks, sorted(blamed["ours"]), message)
    print({checker: f"{count} of {len(FAULTS)}" for checker, count in right.items()})


if __name__ == "__main__":
    main()
