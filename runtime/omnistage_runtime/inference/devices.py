"""Chooses a torch engine's device and dtype."""

import logging
import os

import torch

from omnistage_runtime import EngineConfig

logger = logging.getLogger(__name__)


class DeviceError(Exception):
    """The replica's accelerators are not what its stage asked for."""


def choose_devices(config: EngineConfig) -> list[torch.device]:
    """The stage's devices, for an engine that shards. Also prepares the libraries for them.

    A replica that was given none computes on the CPU, even where it can see an accelerator: on a
    cluster that one belongs to another pod.
    """
    torch.set_num_threads(config.threads)
    # For an accelerator, transformers would fetch code from the hub at each load, unpinned.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    if not config.devices:
        return [torch.device("cpu")]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = torch.accelerator.device_count() if accelerator else 0
    if accelerator is None or found < config.devices:
        raise DeviceError(
            f"stage {config.stage} was given {config.devices} accelerator(s), but torch "
            f"{torch.__version__} finds {found}: use an image that is built for the pool's "
            "devices, and check the node's driver"
        )
    logger.info(
        "stage %s computes on %d %s device(s)", config.stage, config.devices, accelerator.type
    )
    return [torch.device(accelerator.type, index) for index in range(config.devices)]


def choose_device(config: EngineConfig) -> torch.device:
    """The device of an engine that cannot shard."""
    if config.devices > 1:
        raise DeviceError(
            f"stage {config.stage} cannot use {config.devices} accelerators in one replica: "
            "set devices to 1, and add replicas"
        )
    return choose_devices(config)[0]


def choose_dtype(name: str, device: torch.device) -> torch.dtype | str:
    """The `dtype` to load with. Most CPUs emulate half precision, so there `auto` is float32."""
    return "auto" if name == "auto" and device.type != "cpu" else exact_dtype(name, device)


def exact_dtype(name: str, device: torch.device) -> torch.dtype:
    """For an engine that ignores the checkpoint's dtype: on an accelerator, `auto` is bfloat16."""
    automatic = "float32" if device.type == "cpu" else "bfloat16"
    dtype: torch.dtype = getattr(torch, automatic if name == "auto" else name)
    return dtype


def disable_cudnn_attention() -> None:
    """With it, two identical runs differ, and each new shape takes longer to plan than to run."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the tensor's kernels, and then copies it.

    A plain copy would wait for them inside the CUDA driver, where it holds up the copies of every
    other thread. Colocated stages would then take turns instead of overlapping.
    """
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor.cpu()
