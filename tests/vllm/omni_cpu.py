"""A platform on which vLLM-Omni's diffusion stages run without an accelerator.

Upstream has no such platform. `weekly_omni.py` registers this one.
"""

import psutil
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

_MEMORY = psutil.virtual_memory()


def _returning(value):
    return classmethod(lambda *_, **__: value)


class CpuOmniPlatform(OmniPlatform, CpuPlatform):
    _omni_enum = getattr(OmniPlatformEnum, "OOT", OmniPlatformEnum.UNSPECIFIED)

    get_torch_device = _returning(torch.device("cpu"))
    get_device_count = _returning(1)
    get_free_memory = _returning(_MEMORY.available)
    get_device_memory = _returning((_MEMORY.available, _MEMORY.total))
    get_diffusion_attn_backend_cls = _returning(
        "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"
    )
    supports_torch_inductor = _returning(False)
    max_memory_allocated = max_memory_reserved = _returning(0)
    get_device_version = set_device = synchronize = _returning(None)
    empty_cache = reset_peak_memory_stats = _returning(None)
