"""Run the `advsweep` command as `python launch.py ...`."""

from sweep.cli import main

if __name__ == "__main__":
    main()
