"""The `convfy` command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="convfy", description="Train models for the discrete loss they are judged by."
    )
    parser.add_argument("--version", action="version", version=f"convfy {version('convfy')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train on handwritten digits, beside logistic regression")
    parser.parse_args(arguments)

    from convfy.demo import demo  # scikit-learn is slow to import, and --help does not need it

    demo()
    return 0
