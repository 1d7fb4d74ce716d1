"""From the words on the command line to a command and its arguments."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

import onnxfix
from onnxfix._cli.commands import COMMANDS, REPAIR, Command
from onnxfix._pipeline.options import Flag
from onnxfix._support.errors import InputError

_EXITS = """\
exit codes:
  0  the target has no known objection, and the model computes what it did
  1  blockers remain (check: problems found; compare: the models differ; explain: nothing recognised)
  2  bad usage, or an unreadable input
  3  the numeric check failed, or needs inputs that could not be made up
Unless the exit code is 0, OUT is neither created nor changed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(words: list[str]) -> tuple[Command, dict[str, Any]]:
    """The command, and the arguments that were given."""
    for command in COMMANDS:
        if words[:1] == [command.name]:
            return command, vars(_parser(command, prog=f"onnxfix {command.name}").parse_args(words[1:]))
    return REPAIR, vars(_parser(REPAIR, prog="onnxfix", usage=_overview(), epilog=_EXITS).parse_args(words))


def _overview() -> str:
    commands = (REPAIR, *COMMANDS)
    width = max(len(command.synopsis) for command in commands)
    return "\n       ".join(f"onnxfix {command.synopsis:{width}}  {command.purpose}" for command in commands)


def _parser(command: Command, **texts: Any) -> _Parser:
    parser = _Parser(
        description=command.description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        **texts,
    )
    for name, settings in command.arguments.items():
        parser.add_argument(name, **settings)
    parser.add_argument("--version", action="version", version=f"onnxfix {onnxfix.__version__}")
    titles = dict.fromkeys(flag.group for flag in command.flags)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for flag in command.flags:
        groups[flag.group].add_argument(f"--{flag.name}", help=flag.help, **_settings(flag))
    if command.reads_settings:
        parser.add_argument("--no-config", action="store_true", help="ignore setup.cfg and pyproject.toml")
    return parser


def _settings(flag: Flag) -> dict[str, Any]:
    if not flag.kind.placeholder:
        return {"action": "store_true"}
    return {
        "metavar": flag.kind.placeholder,
        "type": flag.kind.type,
        "action": "append" if flag.kind.repeats else "store",
    }
