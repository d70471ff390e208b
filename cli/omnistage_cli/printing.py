"""The formats that commands print."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any

import typer
import yaml


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="The format of standard output.")]


def as_yaml(documents: Iterable[Any]) -> str:
    """Which kubectl reads back as they were."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100)


class _Dumper(yaml.SafeDumper):
    """Writes as the examples are written: lists indented, and plain ones on a line."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        plain = not any(isinstance(item, dict | list) for item in sequence)
        return super().represent_sequence(tag, sequence, plain)


# PyYAML would leave strings such as 1e3 and y bare, and kubectl would read a number and a truth.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"([-+]?[\d.]+([eE][-+]?\d+)?|[yYnN])$"), None
)
