"""Runs vLLM's server: `python3 -m omnistage_runtime.engines.vllm_chat.launcher SPEC_FILE`.

It checks the stage's options against the installed vLLM, and then runs the `vllm serve` command.
"""

import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from omnistage_api.problems import suggest
from omnistage_runtime import EngineConfig
from omnistage_runtime.engines.vllm_chat.arguments import command_line
from omnistage_runtime.engines.vllm_chat.protocol import ServerSpec


def main(spec: ServerSpec) -> None:
    _check_devices(spec)
    check_parser(spec.tool_call_parser)
    arguments = dict(spec.arguments)
    sys.argv = ["vllm", "serve", arguments.pop("model"), *engine_flags(arguments), *spec.flags]
    distribution("vllm").entry_points["vllm"].load()()


def engine_flags(arguments: dict[str, Any]) -> list[str]:
    """Returns the flags for these engine arguments, once vLLM's own parser has accepted them."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = _refuse
    flags = command_line(parser, arguments)
    parser.parse_args(flags)
    return flags


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"vLLM refuses an option: {message}")


def check_parser(name: str | None) -> None:
    from vllm.tool_parsers import ToolParserManager

    if name and name not in (names := ToolParserManager.list_registered()):
        raise ValueError(f"vLLM has no tool_call_parser {name}. {suggest(name, names)}")


def _check_devices(spec: ServerSpec) -> None:
    """Refuses an accelerator build of vLLM in a replica that has no accelerator."""
    from vllm.platforms import current_platform

    from omnistage_runtime.inference.devices import DeviceError, choose_devices

    choose_devices(EngineConfig(stage=spec.stage, devices=spec.devices, threads=spec.threads))
    if not spec.devices and not current_platform.is_cpu():
        raise DeviceError(
            f"stage {spec.stage} has no accelerator, and this vLLM is not built for CPUs: "
            "name a pool in pools, or use an image with vLLM's CPU build"
        )


if __name__ == "__main__":
    server_spec = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=ServerSpec)
    try:
        main(server_spec)
    except ValueError as error:  # This includes pydantic's errors, which span several lines.
        Path(server_spec.error_file).write_text(str(error))
        raise
