"""A real vLLM-Omni head and a headless worker, on this machine.

e2e/test_vllm_omni.py does the same on a cluster. The scheduled workflow has no cluster, and runs
this file instead.
"""

import openai
import pytest

from tests.diffusion.client import pictures
from tests.serving import omnimodel, serving
from tests.vllm.omni_pipeline import NAME, write_checkpoint


@pytest.mark.timeout(900)
def test_a_tensor_crosses_from_the_head_to_its_worker(vllm_python, vllm_omni, tmp_path):
    deploy = {"pipeline": NAME, "async_chunk": False, "dtype": "float32"}
    manifest = omnimodel(
        {"name": "sketch", "engine": "vllm-omni", "options": {"deploy": deploy}},
        {"name": "paint", "engine": "vllm-omni", "options": {"connector": {}}},
        model=str(write_checkpoint(tmp_path)),
    )
    with (tmp_path / "sketch-0.dist-info/entry_points.txt").open("a") as file:
        file.write("[vllm_omni.platform_plugins]\ncpu = tests.vllm.omni_pipeline:cpu_platform\n")
    with (
        serving(
            manifest, python=vllm_python, env={"PYTHONPATH": str(tmp_path)}, timeout=600
        ) as server,
        openai.OpenAI(base_url=server.base_url, api_key="none", max_retries=0) as client,
    ):
        for prompt in ("a fox", "a red fox"):
            drawn = client.images.generate(model="test", prompt=prompt)
            assert (pictures(drawn) == len(prompt)).all()
