"""Builds docs/reference.md: every field of the resources, and every option of built-in engines."""

from collections.abc import Iterable, Iterator

from omnistage_api.catalog import ENGINES
from omnistage_api.traits import EngineTraits

from .definitions import definitions
from .schemas import Schema, structural

_INTRODUCTION = """\
# Reference

Use this page to look up a field while you write a manifest. It lists every field of
[OmniModel](#omnimodel), [OmniStage](#omnistage) and [AcceleratorPool](#acceleratorpool), and the
options of the [built-in engines](#built-in-engines). For example, this model transcribes speech on
one to four L4 GPUs:

```yaml
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: transcriber  # a DNS label of at most 40 characters that starts with a letter
spec:
  stages:
    - name: listen
      engine: transformers-asr
      model: openai/whisper-tiny
      pools: [l4]
      autoscaling: {maxReplicas: 4}
```

```sh
omnistage validate transcriber.yaml      # checks the file, and needs no cluster
kubectl explain omnimodel.spec.stages    # shows this page's field descriptions
```

The API server rejects most mistakes at `kubectl apply`. It cannot check an engine's options, or
whether a pool fits. The operator reports those mistakes in the model's `Stalled` condition, and
the last valid spec keeps serving. `omnistage validate` finds both kinds.

The tables use these terms:

| Term | Meaning |
| --- | --- |
| replica | A pod that runs a stage |
| master | A pod that serves the model's HTTP API and sends requests to replicas |
| slot | A replica's capacity for one request at a time |
| unit | A stage and any stages that are colocated with it, which share one process |
| revision | A hash of the spec of a unit or a model, which identifies a version in a rollout |
"""


def reference() -> str:
    parts = [_INTRODUCTION]
    for definition in definitions():
        schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        parts.append(f"## {definition['spec']['names']['kind']}\n\n{schema['description']}\n")
        for name in ("spec", "status"):
            if name in schema["properties"]:
                parts += _sections(name, schema["properties"][name])
    parts.append("## Built-in engines\n")
    parts += map(_engine, ENGINES.values())
    return "\n".join(parts)


def _sections(path: str, schema: Schema) -> Iterator[str]:
    """Yields a table for this object, then one for each large object nested in it."""
    yield f"### `{path}`\n\n{_table(_rows('', schema))}"
    for name, field in schema["properties"].items():
        suffix, inner = _element(field)
        if _is_large(inner):
            yield from _sections(f"{path}.{name}{suffix}", inner)


def _rows(prefix: str, schema: Schema) -> Iterator[tuple[str, str, str]]:
    for name, field in schema.get("properties", {}).items():
        required = "**Required.** " if name in schema.get("required", ()) else ""
        yield f"`{prefix}{name}`", _type(field), required + field.get("description", "")
        suffix, inner = _element(field)
        if not _is_large(inner) and name != "env":
            yield from _rows(f"{prefix}{name}{suffix}.", inner)


def _element(field: Schema) -> tuple[str, Schema]:
    """For a list or a map, returns its path suffix and the schema of its elements."""
    if "items" in field:
        return "[]", field["items"]
    if "additionalProperties" in field:
        return ".*", field["additionalProperties"]
    return "", field


def _is_large(schema: Schema) -> bool:
    return len(schema.get("properties", ())) > 6


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    suffix, inner = _element(field)
    if suffix:
        return f"{'list' if suffix == '[]' else 'map'} of {_type(inner)}"
    kind: str = field.get("type", "any")
    if "minimum" in field and field.get("maximum", 2**31) < 2**31 - 1:
        return f"{kind}, {field['minimum']} to {field['maximum']}"
    return kind


def _engine(traits: EngineTraits) -> str:
    facts = (
        f"Takes {_list(traits.takes)} and produces {_list(traits.gives)}"
        + (f". Must come after a `{traits.follows}` stage" if traits.follows else "")
        + f". Serves {_list(traits.tasks)} requests. "
        + f"`maxConcurrency` defaults to {traits.max_concurrency}"
        + (f", or with `pools` to {traits.pool_concurrency}. " if traits.pool_concurrency else ". ")
        + ("Can shard over several devices. " if traits.shards else "")
        + ("" if traits.accelerated else "Runs on CPUs only. ")
        + (
            "Needs [vLLM-Omni](vllm-omni.md)."
            if traits.grouped
            else f"Needs the pip extra `{traits.extra}`."
        )
        + (f" Supports the request fields {_list(traits.params)}." if traits.params else "")
    )
    for option, mode in traits.modes:
        facts += (
            f" With `{option}`, it takes {_list(mode.takes)}, serves {_list(mode.tasks)} requests,"
            f" and supports {_list(mode.params)}."
        )
    rows = list(_rows("options.", structural(traits.options)))
    return f"### `{traits.name}`\n\n{facts}\n" + (f"\n{_table(rows)}" if rows else "")


def _list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(rows: Iterable[tuple[str, str, str]]) -> str:
    lines = [("Field", "Type", "Meaning"), ("---",) * 3, *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
