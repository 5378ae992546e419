"""Options that take several numbers: `--kernel 3`, `--kernel 3 3 3`, `--kernel 3,3,3`, `--range -1 -1 ...`.

click gives each option a fixed number of words, so `Command` first joins such a run into one word.
"""

import os
import re
from typing import Any

import click

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)"
_NUMBERS = re.compile(rf"{_NUMBER}(?:,{_NUMBER})*,?", re.IGNORECASE)
_PADDED = re.compile(r"0\d+")


class Numbers(click.ParamType):  # type: ignore[type-arg]
    """One or more numbers of one type, as a tuple."""

    def __init__(self, kind: type[int] | type[float]) -> None:
        self.kind = kind
        self.name = "N..." if kind is int else "X..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, tuple):
            return value
        try:
            return tuple(self.kind(word) for word in re.split(r"\s*,\s*|\s+", value.strip()))
        except ValueError:
            wanted = "whole numbers" if self.kind is int else "numbers"
            self.fail(f"it takes {wanted}, not {value!r}.", param, ctx)


def _continues(run: list[str], word: str) -> bool:
    """Whether `word` is one more value of an option that has `run` so far."""
    if not _NUMBERS.fullmatch(word) or (_PADDED.fullmatch(word) and os.path.lexists(word)):
        return False
    return run[-1].endswith(",") or "," not in run[-1]


class Command(click.Command):
    """A command whose `Numbers` options take every number that follows them, except an input's name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            flag: param
            for param in self.get_params(ctx)
            if isinstance(param, click.Option) and not param.is_flag
            for flag in param.opts
        }
        words: list[list[str]] = []  # Each word, then the numbers that it takes.
        positionals, rest = 0, args[::-1]
        while rest and rest[-1] != "--":
            word = rest.pop()
            flag, equals, value = word.partition("=")
            option = options.get(flag)
            if option is None or not (equals or rest):
                positionals += not word.startswith("-")
                words.append([word])
            elif isinstance(option.type, Numbers):
                run = [value if equals else rest.pop()]
                while rest and _continues(run, rest[-1]):
                    run.append(rest.pop())
                words.append([flag, *run])
            else:
                words += [[word]] if equals else [[word], [rest.pop()]]
        inputs = [] if positionals or rest[:-1] else self._take_back_inputs(words)
        joined = [
            f"{word}={','.join(number.removesuffix(',') for number in run)}" if run else word
            for word, *run in words
        ]
        return super().parse_args(ctx, joined + inputs + rest[::-1])

    def _take_back_inputs(self, words: list[list[str]]) -> list[str]:
        """With no input left over, the inputs are the existing files that end a run: `--kernel 3 2024`."""
        many = any(isinstance(param, click.Argument) and param.nargs == -1 for param in self.params)
        for run in reversed(words):
            inputs: list[str] = []
            while len(run) > 2 and os.path.lexists(run[-1]) and (many or not inputs):
                inputs.insert(0, run.pop())
            if inputs:
                return inputs
        return []
