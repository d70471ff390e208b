"""The folder that gets every measurement as soon as it is made."""

import gzip
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from omnistage_cli.bench.samples import RequestType, Sample
from omnistage_cli.profiling.ladder import Ladder
from omnistage_cli.profiling.recording import Packed
from omnistage_cli.profiling.trials import Trial

SATURATED, LIGHT, SWEEP = "saturated", "light", "sweep"


class Run(msgspec.Struct):
    """The requests of one benchmark."""

    purpose: str
    load: float
    """The rate, or for the saturated run the number of clients."""
    samples: dict[RequestType, list[Sample]]


@dataclass(frozen=True)
class Kept:
    folder: Path
    model: str
    swept: str = ""

    @property
    def manifest(self) -> Path:
        return self.folder / f"{self.model}.yaml"

    def profile(self, load: str) -> Path:
        return self.folder / f"{self.model}-{load}.profile.yaml"

    @property
    def _runs(self) -> Path:
        return self.folder / f"{self.model}-{self.swept}.runs.jsonl"

    def add_run(self, run: Run) -> None:
        with self._runs.open("ab") as file:
            file.write(msgspec.json.encode(run) + b"\n")

    def runs(self, purpose: str) -> list[Run]:
        content = self._runs.read_bytes() if self._runs.exists() else b""
        return [r for r in msgspec.json.Decoder(Run).decode_lines(content) if r.purpose == purpose]

    def write_replays(self, load: str, ladders: Sequence[Ladder], trials: Sequence[Trial]) -> None:
        """Keeps the time of every output that the profile was derived from."""
        exchanges = [
            {
                stage: [msgspec.structs.replace(r, context=Packed(b""), inputs=[]) for r in runs]
                for stage, runs in exchange.runs.items()
            }
            for exchange in ladders[0].stage.recording.exchanges
        ]
        content = {
            "exchanges": exchanges,
            "alone": {each.name: each.alone for each in ladders},
            "trials": trials,
        }
        file = self.folder / f"{self.model}-{load}.replays.msgpack.gz"
        file.write_bytes(gzip.compress(msgspec.msgpack.encode(content), compresslevel=1))
