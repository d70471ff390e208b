"""The static description of a built-in engine.

The operator and the masters use it to validate and route without importing the engine or torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from omnistage_api.graph import Kind, Task


class EngineOptions(BaseModel):
    """The base class of an engine's `options`. Keys are snake_case, as in the wrapped libraries."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


@dataclass(frozen=True, kw_only=True)
class EngineTraits:
    """A catalog entry: what a built-in engine takes, gives and needs."""

    name: str
    path: str
    """The engine's class, as `module:Class`."""
    extra: str
    """The pip extra of the `omnistage` distribution that installs the engine's dependencies."""
    takes: frozenset[Kind]
    gives: frozenset[Kind]
    tasks: frozenset[Task]
    params: frozenset[str]
    """The request fields that the engine supports."""
    options: type[EngineOptions]
    max_concurrency: int
    """The default of the stage's `maxConcurrency`."""
    pool_concurrency: int | None = None
    """The default instead for a stage that has `pools`, if an accelerator needs larger batches."""
    follows: str | None = None
    """For an engine that takes tensors, the engine that must produce them."""
    accelerated: bool = True
    """Whether the engine can use an accelerator."""
    shards: bool = False
    """Whether one replica can shard its model over several accelerators."""
    grouped: bool = False
    """Whether replicas form groups, as in vLLM-Omni. Each replica of the first stage is a head, and
    owns some replicas of the other stages, its workers. Only heads receive requests. A group
    starts, rolls out, scales and stops as a whole."""
    optional_inputs: tuple[tuple[str, Kind], ...] = ()
    """Pairs of a boolean option, and a kind of input that the engine also takes if it is set."""
    modes: tuple[tuple[str, "EngineTraits"], ...] = ()
    """Pairs of a boolean option, and the traits that the engine has instead if it is set."""

    def for_options(self, options: Mapping[str, Any]) -> "EngineTraits":
        """The traits of a stage with these options."""
        return next((traits for name, traits in self.modes if options.get(name)), self)

    def inputs(self, options: Mapping[str, Any]) -> frozenset[Kind]:
        """The kinds that a stage with these options takes."""
        return self.takes | {kind for name, kind in self.optional_inputs if options.get(name)}
