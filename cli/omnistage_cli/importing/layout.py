"""From device numbers on one machine to pods: which stages share one, and how many there are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omnistage_cli.importing.deploy_file import device_ids

Replicas = tuple[tuple[int, ...], ...]
"""The devices of each replica of a stage."""


@dataclass(frozen=True)
class Layout:
    groups: int
    """Heads, each with its own workers."""
    counts: tuple[int, ...]
    """Each stage's replicas in one group."""
    hosts: tuple[int, ...]
    """For each stage, the one in whose pod it runs: itself, or an earlier one."""
    parted: tuple[tuple[int, int], ...]
    """Pairs of stages that shared a device, and no longer do."""


def place(id: int, stage: Mapping[str, Any]) -> Replicas:
    """`devices` lists those of all replicas, or those of one, which the others repeat higher up."""
    count, width = int(stage.get("num_replicas") or 1), _width(stage)
    ids = range(width) if stage.get("devices") is None else device_ids(stage["devices"])
    if count == 1 or not ids:
        return (tuple(ids),) * count
    if len(ids) == width:
        return tuple(tuple(n + replica * width for n in ids) for replica in range(count))
    if len(ids) % count:  # vLLM-Omni refuses it too
        raise ValueError(
            f"stage {id} has {count} replicas of {width} device(s) each, and lists {len(ids)}. "
            f"List {width} or {width * count} in devices."
        )
    each = len(ids) // count
    return tuple(tuple(ids[at : at + each]) for at in range(0, len(ids), each))


def _width(stage: Mapping[str, Any]) -> int:
    """The devices that one replica's parallelism takes."""
    sizes = {**stage, **(stage.get("parallel_config") or {})}

    def size(name: str) -> int:
        return int(sizes.get(name) or 1)

    sequence = max(size("sequence_parallel_size"), size("ulysses_degree") * size("ring_degree"))
    others = ("tensor", "pipeline", "data", "cfg")
    return sequence * math.prod(size(f"{kind}_parallel_size") for kind in others)


def lay_out(stages: Sequence[Replicas], *, split: bool) -> Layout:
    """Counts that have a common factor become whole groups, so that no head is the only one.

    Stages that share a device share a pod, if their replicas pair off one to one.
    """
    groups = math.gcd(*map(len, stages))
    group = [replicas[: len(replicas) // groups] for replicas in stages]
    hosts, parted = list(range(len(group))), []
    for later, mine in enumerate(group):
        for earlier, theirs in enumerate(group[:later]):
            if not _overlap(sum(mine, ()), sum(theirs, ())):
                continue
            paired = len(mine) == len(theirs) and all(map(_overlap, mine, theirs))
            # A head's further replicas are workers, in pods that hold nothing else.
            if split or not paired or (earlier == 0 and len(theirs) > 1):
                parted.append((earlier, later))
            else:
                joined = hosts[earlier], hosts[later]
                hosts = [min(joined) if host in joined else host for host in hosts]
    apart = tuple(pair for pair in parted if hosts[pair[0]] != hosts[pair[1]])
    return Layout(groups, tuple(map(len, group)), tuple(hosts), apart)


def _overlap(one: Sequence[int], other: Sequence[int]) -> bool:
    return not set(one).isdisjoint(other)


def pod_devices(stages: Sequence[Replicas], hosts: Sequence[int], id: int) -> tuple[int, list[int]]:
    """How many devices a stage's pod has, and which of those are the stage's."""
    mates = (replicas for replicas, host in zip(stages, hosts, strict=True) if host == hosts[id])
    pod = sorted({device for replicas in mates for device in replicas[0]})
    return len(pod), [pod.index(device) for device in stages[id][0]]
