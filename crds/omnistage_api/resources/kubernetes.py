"""The base of every resource, and the shapes that are borrowed from Kubernetes."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

GROUP = "omnistage.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

LABEL = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
SUBDOMAIN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
MEMORY = r"^([0-9]+(?:\.[0-9]+)?)([MGT]i?)$"
QUANTITY = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?"

ObjectName = Annotated[str, Field(pattern=SUBDOMAIN, max_length=253)]
Memory = Annotated[str, Field(pattern=MEMORY, max_length=20)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Seconds = Annotated[int, Field(ge=0, le=2**31 - 1)]
PositiveSeconds = Annotated[int, Field(ge=1, le=2**31 - 1)]


def memory_bytes(quantity: str) -> int:
    match = re.fullmatch(MEMORY, quantity)
    if match is None:
        raise ValueError(f"{quantity!r} is not an amount of memory")
    number, unit = match.groups()
    base = 1024 if unit.endswith("i") else 1000
    return int(Decimal(number) * base ** ("MGT".index(unit[0]) + 2))


class Shape(BaseModel):
    """As strict as the API server: no unknown field, and no string for a number."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """The API server reads a key with no value as absent."""
        if isinstance(data, Mapping):
            return {key: value for key, value in data.items() if value is not None}
        return data

    def manifest(self) -> dict[str, Any]:
        """As a manifest spells it, with the defaults left out."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Metadata(Shape):
    model_config = ConfigDict(extra="allow")

    name: str
    labels: dict[str, str] = Field({})
    annotations: dict[str, str] = Field({})


class EnvVar(Shape):
    name: Annotated[str, Field(pattern=r"^[ -<>-~]+$", max_length=253)]
    """The variable's name."""
    value: str = ""
    """Its value."""
    value_from: dict[str, Any] | None = None
    """Where its value comes from, as in a container's `env`."""


class Resources(Shape):
    requests: dict[str, int | float | str] = Field({})
    """As in a container."""
    limits: dict[str, int | float | str] = Field({})
    """As in a container. Thread pools are sized from the CPU limit."""


class Toleration(Shape):
    key: str | None = None
    """The taint's key. Left out: every taint."""
    operator: Literal["Exists", "Equal"] | None = None
    """Whether the taint's value must be `value`."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Left out: every effect."""
    toleration_seconds: int | None = None
    """How long a pod stays on a node that gains a `NoExecute` taint."""


class Requirement(Shape):
    key: str
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label is tested."""
    values: list[str] = Field([])
    """For `In` and `NotIn`."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        if self.operator in ("In", "NotIn"):
            return (labels.get(self.key) in self.values) == (self.operator == "In")
        return (self.key in labels) == (self.operator == "Exists")


class LabelSelector(Shape):
    match_labels: dict[str, str] = Field({})
    """Labels that must all be present."""
    match_expressions: list[Requirement] = Field([])
    """Tests that must all pass."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )
