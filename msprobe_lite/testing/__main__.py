"""Runs a script, such as a reproducer, on a simulated or a faulty device."""

import argparse
import runpy
import sys
from pathlib import Path

from msprobe_lite.testing.injection import simulated_device


def main() -> None:
    """Run the script that the command line names, on the device that its flags describe."""
    parser = argparse.ArgumentParser("python -m msprobe_lite.testing", description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="simulate an NPU on this machine's CPU")
    parser.add_argument("--fault", metavar="KEY", help="give the device a known fault, as in F01")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"{options.script} is not a file")
    try:
        device = simulated_device(options.simulate, options.fault)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    sys.argv, sys.path[0] = [str(options.script), *options.arguments], str(options.script.resolve().parent)
    with device:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
