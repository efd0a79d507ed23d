"""The entry point of `python -m sweep`, which cluster jobs use to start the command line."""

from sweep.cli import main

main(prog_name="advsweep")
