"""What the command asks of the worker process on its standard input, and what it gets back."""

from typing import Any

from msgspec import Struct

from omnistage_api.launch import StageLaunch
from omnistage_cli.profiling.format import Load, Profile
from omnistage_cli.profiling.recording import Recording


class Order(Struct, frozen=True, kw_only=True):
    manifest: dict[str, Any]
    """The OmniModel, with the stages to load in one unit."""
    stages: list[StageLaunch]
    devices: dict[str, int]
    pool: str
    checkpoints: dict[str, str]
    load: Load
    prompts: list[str]
    audio: bytes | None = None
    audio_format: str = ""
    requests: int
    seconds: float
    """The shortest time for which a concurrency level is measured."""
    recording: Recording | None = None
    keep_recording: bool = False


class Outcome(Struct, frozen=True, kw_only=True):
    profile: Profile | None = None
    recording: Recording | None = None
    error: str = ""
