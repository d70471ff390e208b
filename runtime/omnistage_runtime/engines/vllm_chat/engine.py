"""The `vllm` engine: fetches the weights, starts vLLM's server, and hands requests to it."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from omnistage_api.engines.vllm import VLLM, VLLM_TRANSCRIPTION, AllVllmOptions, Lora, VllmOptions
from omnistage_api.engines.vllm_releases import untried_release
from omnistage_runtime import Chunk, Engine, EngineConfig, FatalError, LoadError, Request
from omnistage_runtime.engines.vllm_chat.arguments import engine_arguments
from omnistage_runtime.engines.vllm_chat.chat import VllmAnswerer
from omnistage_runtime.engines.vllm_chat.progress import SharedProgress
from omnistage_runtime.engines.vllm_chat.server import VllmServer
from omnistage_runtime.engines.vllm_chat.transcription import VllmTranscriber
from omnistage_runtime.inference.pretrained import SMALL_FILES, fetch_checkpoint

logger = logging.getLogger(__name__)


class VllmChat(
    Engine,
    tasks=VLLM.tasks | VLLM_TRANSCRIPTION.tasks,
    params=VLLM.params | VLLM_TRANSCRIPTION.params,
    resumes=True,
):
    _handler: VllmAnswerer | VllmTranscriber

    async def load(self) -> None:
        config = self.config
        options = AllVllmOptions.model_validate(config.options)
        config.tasks = VLLM.for_options(config.options).tasks
        _check_release()
        arguments, adapters = await asyncio.to_thread(_fetch, config, options)
        loras = {name: f"adapter-{number}" for number, name in enumerate(adapters)}
        flags = _server_flags(options, {loras[name]: path for name, path in adapters.items()})
        self._server = server = VllmServer()
        info = await server.start(config, arguments, flags, options.tool_call_parser)
        if options.transcription:
            self._handler = VllmTranscriber(server)
        else:
            self._handler = VllmAnswerer(server, info, options, loras)
        self._progress = SharedProgress()

    async def warm_up(self) -> None:
        try:
            await self._handler.warm_up()
        except FatalError as error:
            raise LoadError(f"{error}: {self._server.log.last_errors()}") from error

    async def close(self) -> None:
        await self._server.stop()

    async def generate(
        self, request: Request, inputs: AsyncIterator[Chunk]
    ) -> AsyncIterator[Chunk]:
        with self._progress.track(request.progress) as progress:
            output = self._handler.run(replace(request, progress=progress), inputs)
            async with aclosing(output) as chunks:
                async for chunk in chunks:
                    yield chunk


def _check_release() -> None:
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise ModuleNotFoundError("No module named 'vllm'", name="vllm") from None
    if warning := untried_release("vLLM", installed):
        logger.warning(warning)


def _server_flags(options: VllmOptions, adapters: dict[str, Path]) -> list[str]:
    flags = []
    if options.chat_template:
        flags.append(f"--chat-template={options.chat_template}")
    if variables := options.default_chat_template_kwargs:
        flags.append(f"--default-chat-template-kwargs={json.dumps(variables)}")
    if adapters:
        modules = (json.dumps({"name": name, "path": str(path)}) for name, path in adapters.items())
        flags += ["--lora-modules", *modules]
    return flags


def _fetch(config: EngineConfig, options: VllmOptions) -> tuple[dict[str, Any], dict[str, Path]]:
    """Returns the engine arguments, and the folder of each adapter."""
    adapters = {name: _fetch_adapter(config, lora) for name, lora in options.loras.items()}
    ranks = [_rank(folder) for folder in adapters.values()]
    arguments = engine_arguments(config, options.engine_arguments(), ranks)
    return arguments | {"model": str(_fetch_model(config, arguments))}, adapters


def _fetch_model(config: EngineConfig, arguments: dict[str, Any]) -> Path:
    if arguments.get("trust_remote_code"):
        config.fetch("*.py")
    match arguments.get("load_format", "auto"):
        case "auto" | "hf" | "safetensors":
            return fetch_checkpoint(config)
        case "dummy":
            return config.fetch(*SMALL_FILES)
        case _:
            return config.fetch()


def _fetch_adapter(config: EngineConfig, lora: Lora) -> Path:
    source = EngineConfig(stage=config.stage, model=lora.model, model_revision=lora.revision)
    folder = source.fetch("adapter_*")
    if not (folder / "adapter_config.json").is_file():
        raise ValueError(f"{lora.model} is not a PEFT adapter: it has no adapter_config.json")
    return folder


def _rank(adapter: Path) -> int:
    return int(json.loads((adapter / "adapter_config.json").read_bytes())["r"])
