"""The command that links parts."""

from argparse import ArgumentParser, Namespace

from tastore._array.linked import link as link_parts
from tastore._cli.commands import SUCCEEDED
from tastore._cli.terminal import say

SUMMARY = "Join arrays, or records, end to end without copying."


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("parts", metavar="PART", nargs="+", help="a folder or a URL")
    command.add_argument("path", metavar="PATH", help="the link: a folder or a URL")
    command.add_argument(
        "--append",
        action="store_true",
        help="add to the link if it is there; many hosts may do so at once",
    )


def run(arguments: Namespace) -> int:
    if_exists = "append" if arguments.append else "raise"
    with link_parts(arguments.parts, arguments.path, if_exists=if_exists) as link:
        say(
            f"{link.path} is at version {link.version}: size {len(link):,}, "
            f"parts {len(link.parts):,}."
        )
    return SUCCEEDED
