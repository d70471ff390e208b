"""A vLLM-Omni plugin that defines a pipeline of two diffusion stages with no weights.

Upstream's language-model stages cannot run on a CPU, but these can. The second stage's image is a
tensor from the first, so a correct image proves that the connector carried it.
"""

import json
import sys
from pathlib import Path

NAME = "sketch_and_paint"


def write_checkpoint(folder: Path) -> Path:
    """Writes a checkpoint. Putting its folder on PYTHONPATH also installs this plugin."""
    info = folder / "sketch-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sketch\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\nsketch = {__name__}:register\n"
    )
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Paint"}))
    return folder


def cpu_platform():
    return "tests.vllm.omni_cpu.CpuOmniPlatform"


def register():
    from vllm_omni.config.pipeline_registry import register_pipeline
    from vllm_omni.config.stage_config import (
        PipelineConfig,
        StageExecutionType,
        StagePipelineConfig,
    )
    from vllm_omni.diffusion.registry import register_diffusion_model

    def stage(stage_id, name, **fields):
        register_diffusion_model(name, "tests.vllm.omni_stages", name)
        return StagePipelineConfig(
            stage_id,
            name.lower(),
            StageExecutionType.DIFFUSION,
            model_arch=name,
            omni_kv_config={"need_send_cache": False, "need_recv_cache": False},
            **fields,
        )

    sketch = stage(0, "Sketch", stage_output_payload_keys=("sketch",))
    paint = stage(
        1,
        "Paint",
        input_sources=(0,),
        stage_input_payload_keys=("sketch",),
        final_output=True,
        final_output_type="image",
    )
    register_pipeline(PipelineConfig(NAME, "Paint", (sketch, paint)))
    if server := sys.modules.get("vllm_omni.entrypoints.openai.api_server"):
        _serve_without_a_language_model(server)


def _serve_without_a_language_model(server):
    """Patches upstream's server, which assumes that a multi-stage pipeline has a language model."""
    prepare = server.omni_init_app_state

    async def prepare_as_for_diffusion(omni, state, args):
        stages = omni.engine.stage_configs
        omni.engine.stage_configs = stages[-1:]
        await prepare(omni, state, args)
        omni.engine.stage_configs = state.stage_configs = stages

    server.omni_init_app_state = prepare_as_for_diffusion
