"""`python -m msprobe_lite` is `msprobe-lite`."""

from msprobe_lite.cli import main

if __name__ == "__main__":
    main()
