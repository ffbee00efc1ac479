"""`python -m loopwright` is the `loopwright` command."""

from .cli import main

main(prog_name="loopwright")
