"""How a replica reports a vLLM that cannot start, on a stand-in for the launcher."""

import tempfile

import pytest

from omnistage_runtime import EngineConfig, LoadError
from omnistage_runtime.engines.vllm_chat import server

LOG = """\
(APIServer pid=5) WARNING [system.py:1] This can cause `OSError: Too many open files`
(EngineCore pid=7) ERROR [core.py:1] Traceback (most recent call last):
(EngineCore pid=7) ERROR [core.py:1] ValueError: No available memory for the cache blocks.
(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above.
"""


async def test_the_error_quotes_the_cause_from_the_engine_cores_log(tmp_path, monkeypatch, capfd):
    (tmp_path / "failing.py").write_text(f"raise SystemExit({LOG!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(server, "LAUNCHER", "failing")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(LoadError, match=r"status 1: ValueError: No available memory[^;]*; Runtime"):
        await server.VllmServer().start(EngineConfig(stage="any"), {}, [], None)
    assert LOG in capfd.readouterr().out
    assert not list(tmp_path.glob("vllm-*"))
