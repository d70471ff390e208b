"""OmniModel."""

from typing import Annotated, Any, Literal

from pydantic import Field

from omnistage_api.control import Limits
from omnistage_api.resources.kubernetes import (
    LABEL,
    EnvVar,
    Metadata,
    ObjectName,
    PositiveSeconds,
    Resources,
    Seconds,
    Shape,
    Text,
)
from omnistage_api.resources.stage import MAX_STAGES, Count, StageSpec

HTTP_URL = r"^https?://[^ ]+$"
ABSOLUTE_PATH = r"^/"

Port = Annotated[int, Field(ge=1024, le=65535)]
Positive = Annotated[int, Field(ge=1)]

_LIMITS = Limits()


class Hub(Shape):
    token_secret: ObjectName | None = None
    """A Secret whose key `token` holds a hub token, for gated and private models."""
    endpoint: Annotated[str, Field(pattern=HTTP_URL, max_length=1024)] | None = None
    """The URL of a mirror of the hub."""


class Service(Shape):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """How the Service is exposed."""
    labels: dict[str, str] = Field({})
    """More labels for the Service."""
    annotations: dict[str, str] = Field({})
    """Annotations for the Service."""
    node_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """For the types `NodePort` and `LoadBalancer`. Left out: Kubernetes chooses."""
    external_traffic_policy: Literal["Cluster", "Local"] | None = None
    """For the types `NodePort` and `LoadBalancer`."""
    load_balancer_class: Text | None = None
    """For the type `LoadBalancer`."""
    load_balancer_source_ranges: list[str] = Field([])
    """For the type `LoadBalancer`: the CIDRs that may connect."""


class Master(Shape):
    replicas: Annotated[int, Field(ge=1, le=100)] = 2
    """How many masters serve the HTTP API."""
    api_key_secret: ObjectName | None = None
    """A Secret in which every value is a valid API key. Left out: no key is asked for."""
    service: Service = Field(default_factory=Service)
    """The Service that clients use."""
    resources: Resources | None = None
    """CPU and memory for each master."""
    pod_template: dict[str, Any] = Field({})
    """Merged last over a master's pod."""
    max_queue: Annotated[int, Field(ge=0)] = _LIMITS.max_queue
    """Requests that one master lets wait for a stage, beyond the stage's slots."""
    max_body_bytes: Positive = _LIMITS.max_body_bytes
    """The largest request body."""
    max_audio_seconds: PositiveSeconds = int(_LIMITS.max_audio_seconds)
    """The longest audio in a request."""
    max_pixels: Positive = _LIMITS.max_pixels
    """The largest image in a request."""


class Timeouts(Shape):
    request_seconds: PositiveSeconds = int(_LIMITS.request_seconds)
    """The longest that a request may take."""
    hold_seconds: Seconds = int(_LIMITS.hold_seconds)
    """How long a request waits for a stage that has no replica."""
    drain_seconds: Seconds = int(_LIMITS.drain_seconds)
    """How long a removed replica or master may finish its requests. A change rolls all stages."""
    write_seconds: PositiveSeconds = int(_LIMITS.write_seconds)
    """How long a client may leave its answer unread."""


class ReadinessRequest(Shape):
    path: Annotated[str, Field(pattern=ABSOLUTE_PATH, max_length=253)] = "/v1/chat/completions"
    """The route to POST to."""
    body: dict[str, Any]
    """The JSON body."""


class Volume(Shape):
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim. ReadWriteMany, if replicas run on several nodes."""
    host_path: Annotated[str, Field(pattern=ABSOLUTE_PATH, max_length=1024)] | None = None
    """A folder on each node."""


class Cache(Shape):
    weights: Volume | None = None
    """Holds the weights, in the layout of the Hugging Face hub cache. A filled volume may be
    read-only, and needs no network. Left out: each pod downloads its own."""
    compile: Volume | None = None
    """Holds snapshots of compiled kernels, so that only a stage's first replica starts cold."""


class PortRange(Shape):
    first: Port = Field(20_000, alias="from")
    """The first port."""
    last: Port = Field(29_999, alias="to")
    """The last port."""


class Network(Shape):
    host_network: bool = False
    """Run masters and replicas on their nodes' networks. Cannot be changed."""
    port_range: PortRange = Field(default_factory=PortRange)
    """The ports that may be bound with `hostNetwork`. Cannot be changed."""
    encryption: bool = True
    """Encrypt the traffic between masters and stages. Peers authenticate either way. Cannot be
    changed."""
    allow_from: list[dict[str, Any]] | None = None
    """Who may reach the HTTP API, as the `from` of a NetworkPolicy. Left out: anyone. Excludes
    `hostNetwork`."""


class Step(Shape):
    weight: Annotated[int, Field(ge=1, le=100)]
    """The percentage of requests that go to the new revision."""
    seconds: Seconds
    """How long to stay at this weight."""


class Rollout(Shape):
    max_surge: Count = 1
    """Replicas of each stage that may run beyond its count."""
    max_unavailable: Count = 0
    """Replicas of each stage that may be missing from its count."""
    replace_last_replica: bool = False
    """With no room for a new replica, stop a stage's last one and hold requests meanwhile."""
    steps: Annotated[list[Step], Field(max_length=32)] = Field([])
    """Canary steps, by rising weight."""
    check: dict[str, Any] | None = None
    """The `spec` of a Job that must succeed against the new revision."""
    progress_deadline_seconds: PositiveSeconds = 3600
    """A revision that makes no progress for this long has failed."""
    auto_rollback: bool = True
    """Return to the last good revision when a new one fails."""
    paused: bool = False
    """Hold a rollout where it is."""
    retry_token: str = ""
    """Any new value tries a failed revision again."""


class OmniModelSpec(Shape):
    """The stages, and how they are served."""

    model: Text | None = None
    """A hub id or a path: the default for every stage."""
    model_revision: Text | None = None
    """A branch, tag or commit of `model` on the hub."""
    served_model_names: list[Text] = Field([])
    """More names that clients may use, beside the OmniModel's own."""
    hub: Hub = Field(default_factory=Hub)
    """How to reach the Hugging Face hub."""
    image: Text | None = None
    """The default image of all pods. Left out: the chart's."""
    env: list[EnvVar] = Field([])
    """Variables for all pods."""
    pod_template: dict[str, Any] = Field({})
    """Merged over all pods: a pull secret or a service account is said once."""
    stages: Annotated[list[StageSpec], Field(min_length=1, max_length=MAX_STAGES)]
    """The stages, each after those that feed it."""
    master: Master = Field(default_factory=Master)
    """The masters, which hold the HTTP API and the queue."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """How long requests may take and wait."""
    readiness_request: ReadinessRequest | None = None
    """A request that a revision must answer before it gets traffic. Left out: a small one that
    suits the stages."""
    cache: Cache = Field(default_factory=Cache)
    """Volumes that replicas share."""
    network: Network = Field(default_factory=Network)
    """Ports, encryption and access."""
    rollout: Rollout = Field(default_factory=Rollout)
    """How a change reaches the running model."""
    restart_token: str = ""
    """Any new value rolls all stages, onto the newest hub commit and the pools as they now are."""
    suspend: bool = False
    """Stop every replica, and keep the counts. The masters stay, and refuse requests."""


class ModelMetadata(Metadata):
    name: Annotated[str, Field(pattern=LABEL, max_length=40)]


class OmniModel(Shape):
    """A model made of stages, behind one OpenAI-compatible address."""

    api_version: Literal["omnistage.dev/v1alpha1"]
    kind: Literal["OmniModel"]
    metadata: ModelMetadata
    spec: OmniModelSpec
