"""The `gradkernels` command. Each subcommand is a module with `add_arguments` and `run`."""

from gradkernels._cli.command import main
