"""Builds vLLM's environment and engine arguments from a stage's settings and options."""

import argparse
import json
import math
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import EntryPoint
from typing import Any

from omnistage_api.problems import suggest
from omnistage_runtime import EngineConfig

ENVIRONMENT = {
    # A replica is one pod. By default, vLLM finds its IP by routing to a public address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # A forked child would keep the replica's sockets open after the replica has died.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # By default, the vLLM in every pod would pin its threads to the node's first cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The Rust frontend of newer releases cannot run our middleware.
    "VLLM_USE_RUST_FRONTEND": "0",
}
"""Default environment variables. A stage's `env` overrides them."""
PLUGIN_GROUPS = tuple(
    f"vllm.{kind}_plugins" for kind in ("general", "io_processor", "platform", "stat_logger")
)
"""The entry point groups that vLLM loads by default, and that `VLLM_PLUGINS` filters."""

CPU_KV_CACHE_BYTES = 2 * 2**30
FIT_KV_CACHE = -1
"""The `max_model_len` that tells vLLM to use the longest context that fits in the KV cache."""
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values of `max_lora_rank` that vLLM has kernels for."""
OTHER_PARALLELISM = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
)


def environment(inherited: Mapping[str, str], entry_points: Iterable[EntryPoint]) -> dict[str, str]:
    """Returns the server's variables. `entry_points` are those installed in `PLUGIN_GROUPS`.

    If the image also has vLLM-Omni, its plugin is left out. It replaces some of vLLM's models, such
    as Qwen-Omni, with classes that crash under vLLM's own model runner.
    """
    plugins = {each.name: each.module.partition(".")[0] for each in entry_points}
    defaults = dict(ENVIRONMENT)
    if "vllm_omni" in plugins.values():
        defaults["VLLM_PLUGINS"] = ",".join(n for n in plugins if plugins[n] != "vllm_omni")
    # The masters check the clients' keys.
    return defaults | {name: value for name, value in inherited.items() if name != "VLLM_API_KEY"}


def engine_arguments(
    config: EngineConfig, explicit: Mapping[str, Any], lora_ranks: Collection[int] = ()
) -> dict[str, Any]:
    """Derives defaults from the stage, and overrides them with the `explicit` options."""
    derived: dict[str, Any] = {"max_num_seqs": config.max_concurrency, "use_tqdm_on_load": False}
    if config.devices:
        derived["tensor_parallel_size"] = _tensor_parallel_size(config.devices, explicit)
    else:
        # On a CPU, vLLM's defaults would emulate half precision, compile for minutes, and take most
        # of the node's memory for the KV cache.
        derived |= {"dtype": "float32", "enforce_eager": True}
        if not explicit.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
            derived |= {"kv_cache_memory_bytes": CPU_KV_CACHE_BYTES, "max_model_len": FIT_KV_CACHE}
    if lora_ranks:
        rank = next((rank for rank in LORA_RANKS if rank >= max(lora_ranks)), max(lora_ranks))
        count = len(lora_ranks)
        derived |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": min(count, 4)}
        derived["max_cpu_loras"] = max(count, explicit.get("max_loras") or 0)
    keep_derived = {name for name in derived if explicit.get(name) is None}
    if explicit.get("dtype") == "auto":
        keep_derived.add("dtype")
    return derived | {name: value for name, value in explicit.items() if name not in keep_derived}


def _tensor_parallel_size(devices: int, explicit: Mapping[str, Any]) -> int:
    """Defaults to the devices that the other kinds of parallelism leave. All must be used."""
    others: int = math.prod(explicit.get(name) or 1 for name in OTHER_PARALLELISM)
    size: int = explicit.get("tensor_parallel_size") or max(devices // others, 1)
    if size * others != devices:
        names = [n for n in ("tensor_parallel_size", *OTHER_PARALLELISM) if explicit.get(n)]
        settings = " and ".join(f"{name} {explicit[name]}" for name in names)
        raise ValueError(
            f"the stage has {devices} device(s), which {settings} cannot use exactly: "
            "change devices, or leave tensor_parallel_size out"
        )
    return size


def command_line(parser: argparse.ArgumentParser, arguments: Mapping[str, Any]) -> list[str]:
    """Spells engine arguments as flags of `parser`, which is that of the installed vLLM.

    Raises `ValueError` for a name or a value that this vLLM does not accept.
    """
    actions = {action.dest: action for action in parser._actions if action.dest != "help"}
    flags = []
    for name, value in arguments.items():
        if name not in actions:
            near = suggest(name, actions)
            cure = near if near.startswith("Did") else "See `vllm serve --help=all`."
            raise ValueError(f"this vLLM has no engine argument {name}. {cure}")
        if value is not None:
            flags += _flag(parser, actions[name], value)
    return flags


def _flag(parser: argparse.ArgumentParser, action: argparse.Action, value: Any) -> list[str]:
    flag = next(each for each in action.option_strings if each.startswith("--"))
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"{action.dest} must be true or false, and is {value!r}")
        # Releases spell a negation differently, so find the spelling that gives the value.
        for spelling in action.option_strings:
            action(parser, parsed := argparse.Namespace(), None, spelling)
            if getattr(parsed, action.dest) == value:
                return [spelling]
        if bool(action.default) != value:
            raise ValueError(f"this vLLM has no flag that sets {action.dest} to {value}")
        return []
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [flag, *map(_text, value)] if value else []
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
