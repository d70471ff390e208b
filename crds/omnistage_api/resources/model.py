"""The OmniModel resource. Its stages are defined in stage.py."""

from typing import Annotated, Any, Literal

from pydantic import Field

from omnistage_api.control import Limits
from omnistage_api.launch import CALL_DRAIN_SECONDS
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
ORIGIN = r"^(\*|[a-z][-+.a-z0-9]*://([a-z0-9][-_.a-z0-9]*|\[[0-9a-f:.]+\])(:[0-9]{1,5})?)$"
PATH_PREFIX = r"^/([-_~A-Za-z0-9][-._~A-Za-z0-9]*/)*([-_~A-Za-z0-9][-._~A-Za-z0-9]*)?$"
HOSTNAME = r"^(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
BUCKET_URL = r"^(s3|gs|az)://[a-z0-9][-._a-z0-9]*(/[-_=A-Za-z0-9][-._=A-Za-z0-9]*)*/?$"

Port = Annotated[int, Field(ge=1024, le=65535)]
Positive = Annotated[int, Field(ge=1)]
Origin = Annotated[str, Field(pattern=ORIGIN, max_length=300)]
Hostname = Annotated[str, Field(pattern=HOSTNAME, max_length=253)]

_LIMITS = Limits()


class Hub(Shape):
    token_secret: ObjectName | None = None
    """The name of a Secret whose key `token` holds a Hugging Face token. Gated and private models
    need one."""
    endpoint: Annotated[str, Field(pattern=HTTP_URL, max_length=1024)] | None = None
    """The URL of a Hugging Face Hub mirror to download from."""


class Service(Shape):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The type of the Service."""
    labels: dict[str, str] = Field({})
    """Extra labels for the Service."""
    annotations: dict[str, str] = Field({})
    """Annotations for the Service."""
    node_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The node port, for the types `NodePort` and `LoadBalancer`. If unset, Kubernetes chooses
    one."""
    external_traffic_policy: Literal["Cluster", "Local"] | None = None
    """The Service's external traffic policy, for the types `NodePort` and `LoadBalancer`."""
    load_balancer_class: Text | None = None
    """The load balancer implementation to use, for the type `LoadBalancer`."""
    load_balancer_source_ranges: list[str] = Field([])
    """The CIDRs that may connect, for the type `LoadBalancer`."""


class ParentRef(Shape):
    name: ObjectName
    """The name of the Gateway."""
    namespace: ObjectName | None = None
    """The Gateway's namespace. Defaults to the model's."""
    section_name: ObjectName | None = None
    """The name of one of the Gateway's listeners. If unset, the route attaches to all."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Attaches the route only to the listeners on this port."""
    group: Annotated[str, Field(max_length=253)] | None = None
    """The parent's API group, if it is not a Gateway."""
    kind: Text | None = None
    """The parent's kind, if it is not a Gateway."""


class MasterRoute(Shape):
    parent_refs: Annotated[list[ParentRef], Field(max_length=32)] = Field([])
    """The Gateways to attach the model's HTTPRoute to. With none, the operator creates no
    HTTPRoute, and you can point an Ingress at `pathPrefix`."""
    hostnames: Annotated[list[Hostname], Field(max_length=16)] = Field([])
    """The host names that the HTTPRoute matches. If unset, those of the Gateway's listeners."""
    path_prefix: Annotated[str, Field(pattern=PATH_PREFIX, max_length=253)] = "/"
    """The path under which the model is served, such as `/voice`. The Service also keeps answering
    without it. Changing this restarts the masters, but no stage."""
    disable_timeout: bool = True
    """Turns off the Gateway's request timeout, which would cut off held requests, streams and
    WebSockets. Set it to false for a Gateway that refuses an HTTPRoute with `timeouts`."""
    labels: dict[str, str] = Field({})
    """Extra labels for the HTTPRoute."""
    annotations: dict[str, str] = Field({})
    """Annotations for the HTTPRoute."""

    @property
    def prefix(self) -> str:
        """`pathPrefix` with no trailing slash, so the root is the empty string."""
        return self.path_prefix.rstrip("/")


class Master(Shape):
    replicas: Annotated[int, Field(ge=1, le=100)] = 2
    """The number of master pods."""
    api_key_secret: ObjectName | None = None
    """The name of a Secret in which every value is a valid API key. If unset, requests need no
    key."""
    service: Service = Field(default_factory=Service)
    """Settings for the Service that clients connect to."""
    route: MasterRoute | None = None
    """Serves the model on an address that it shares with others, behind a Gateway or an Ingress."""
    cors_origins: Annotated[list[Origin], Field(max_length=256)] = Field([])
    """The origins from which a browser may call the API, such as `https://app.example.com`, or `*`
    for all. By default, only the model's own page may."""
    resources: Resources | None = None
    """CPU and memory for each master pod. A master keeps all that it holds for clients within its
    memory limit, or without one within its memory request, which defaults to `2Gi`."""
    pod_template: dict[str, Any] = Field({})
    """A partial pod template for the masters. It is merged last, so it overrides all other
    settings."""
    max_queue: Annotated[int, Field(ge=0)] = _LIMITS.max_queue
    """How many requests each master may queue for a stage whose slots are all taken. Further
    requests are rejected."""
    max_body_bytes: Positive = _LIMITS.max_body_bytes
    """The maximum size of a request body, in bytes."""
    max_audio_seconds: PositiveSeconds = int(_LIMITS.max_audio_seconds)
    """The maximum duration of the audio in a request."""
    max_pixels: Positive = _LIMITS.max_pixels
    """The maximum number of pixels in an image in a request."""


class Timeouts(Shape):
    request_seconds: PositiveSeconds = int(_LIMITS.request_seconds)
    """The maximum total duration of a request."""
    hold_seconds: Seconds = int(_LIMITS.hold_seconds)
    """How long a master holds a request while a stage on its route has no replica, for example
    during a scale-up from zero."""
    drain_seconds: Seconds = int(_LIMITS.drain_seconds)
    """How long a terminating replica or master may take to finish its requests. Changing this
    restarts every stage."""
    call_drain_seconds: Seconds = CALL_DRAIN_SECONDS
    """How long a terminating master keeps its Realtime calls open. It exits as soon as they have
    ended. Changing this restarts the masters, but no stage."""
    write_seconds: PositiveSeconds = int(_LIMITS.write_seconds)
    """How long a client may stall while sending its body or reading its response."""


class ReadinessRequest(Shape):
    path: Annotated[str, Field(pattern=ABSOLUTE_PATH, max_length=253)] = "/v1/chat/completions"
    """The HTTP path to POST the request to."""
    body: dict[str, Any]
    """The request's JSON body."""


class Volume(Shape):
    claim_name: ObjectName | None = None
    """The name of a PersistentVolumeClaim. It must be ReadWriteMany if replicas run on several
    nodes. Set either this or `hostPath`."""
    host_path: Annotated[str, Field(pattern=ABSOLUTE_PATH, max_length=1024)] | None = None
    """The path of a folder on each node. Set either this or `claimName`."""


class Cache(Shape):
    weights: Volume | None = None
    """A volume for model weights, in the layout of the Hugging Face cache. If it already holds the
    weights, it may be read-only and pods need no network. If unset, each pod downloads its own
    copy."""
    compile: Volume | None = None
    """A volume for snapshots of compiled kernels. A stage's first replica compiles them, and later
    replicas reuse them and so start faster."""


class Store(Shape):
    claim_name: ObjectName | None = None
    """The name of a PersistentVolumeClaim. It must be ReadWriteMany if masters run on several
    nodes."""
    host_path: Annotated[str, Field(pattern=ABSOLUTE_PATH, max_length=1024)] | None = None
    """The path of a folder that every master's node shares, and that the masters may write to."""
    url: Annotated[str, Field(pattern=BUCKET_URL, max_length=1024)] | None = None
    """A bucket, or a folder in one, as `s3://BUCKET/FOLDER`, `gs://…` or `az://…`."""
    secret_name: ObjectName | None = None
    """The name of a Secret with the credentials for `url`, whose keys are the cloud's usual
    environment variables. If unset, the masters use `env` or their service account."""


class PortRange(Shape):
    first: Port = Field(20_000, alias="from")
    """The lowest port of the range."""
    last: Port = Field(29_999, alias="to")
    """The highest port of the range."""


class Network(Shape):
    host_network: bool = False
    """Runs masters and replicas with `hostNetwork`. This field is immutable."""
    port_range: PortRange = Field(default_factory=PortRange)
    """The ports that masters and replicas may bind when `hostNetwork` is true. Masters use the
    lower half, and replicas the upper half. This field is immutable."""
    encryption: bool = True
    """Encrypts the traffic among masters and replicas. They authenticate each other even if this is
    false. This field is immutable."""
    allow_from: list[dict[str, Any]] | None = None
    """The peers that may reach the HTTP API, in the format of a NetworkPolicy's `from`. If unset,
    the namespace's own NetworkPolicies decide, and without any, all may. It cannot be used
    with `hostNetwork`."""


class Step(Shape):
    weight: Annotated[int, Field(ge=1, le=100)]
    """The percentage of requests that go to the new revision."""
    seconds: Seconds
    """How long to stay at this weight before the next step."""


class Rollout(Shape):
    max_surge: Count = 1
    """How many replicas a stage may have above its desired count during a rollout."""
    max_unavailable: Count = 0
    """How many replicas a stage may fall below its desired count during a rollout."""
    replace_last_replica: bool = False
    """If the cluster has no room for a new replica, allows a rollout to stop a stage's last old
    replica to make room. Masters hold requests until the new one is ready."""
    steps: Annotated[list[Step], Field(max_length=32)] = Field([])
    """Canary steps, in order of increasing weight."""
    check: dict[str, Any] | None = None
    """The `spec` of a Job that tests the new revision. The rollout continues only if the Job
    succeeds."""
    progress_deadline_seconds: PositiveSeconds = 3600
    """A rollout that makes no progress for this long is marked as failed."""
    auto_rollback: bool = True
    """Rolls back to the last good revision when a new one fails."""
    paused: bool = False
    """Pauses a rollout at its current state."""
    retry_token: str = ""
    """Set this to any new value to retry a revision that failed."""
    history_limit: Annotated[int, Field(ge=0, le=100)] = 3
    """How many earlier revisions to keep for `omnistage rollout undo`. They have no pods."""


class OmniModelSpec(Shape):
    """The model's stages, and how they are served."""

    model: Text | None = None
    """The default checkpoint for all stages: a Hugging Face model id, a path in the pod, or an
    `s3://`, `gs://`, `az://` or `oci://` URL."""
    model_revision: Text | None = None
    """The branch, tag or commit of `model` on the Hugging Face Hub."""
    served_model_names: list[Text] = Field([])
    """Other names that clients may send as `model`, in addition to the OmniModel's name."""
    hub: Hub = Field(default_factory=Hub)
    """Settings for downloads from the Hugging Face Hub."""
    image: Text | None = None
    """The default image for the model's pods. Defaults to the chart's `images.runtime`."""
    env: list[EnvVar] = Field([])
    """Environment variables for all of the model's pods."""
    pod_template: dict[str, Any] = Field({})
    """A partial pod template that is merged over all of the model's pods. Use it for shared
    settings, such as a pull secret or a service account."""
    stages: Annotated[list[StageSpec], Field(min_length=1, max_length=MAX_STAGES)]
    """The model's stages. List each stage after the stages that send it input."""
    master: Master = Field(default_factory=Master)
    """Settings for the masters, the pods that serve the HTTP API and queue requests."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """Timeouts for requests and for draining."""
    readiness_request: ReadinessRequest | None = None
    """A request that a new revision must answer successfully before it receives traffic. If unset,
    the masters build a small request that suits the stages."""
    cache: Cache = Field(default_factory=Cache)
    """Volumes in which replicas share weights and compiled kernels."""
    store: Store | None = None
    """Where the masters keep what clients make: cloned voices, finished videos and responses. Set
    one of `claimName`, `hostPath` and `url`. Changing this restarts the masters, but no stage."""
    network: Network = Field(default_factory=Network)
    """Settings for host networking, encryption and access to the HTTP API."""
    rollout: Rollout = Field(default_factory=Rollout)
    """How a change to the spec is rolled out."""
    restart_token: str = ""
    """Set this to any new value to roll out all stages again. The new pods use the latest Hugging
    Face commit and the pools' current settings."""
    suspend: bool = False
    """Stops all replicas, and remembers their counts for when you resume. The masters keep running,
    and reject requests."""


class ModelMetadata(Metadata):
    name: Annotated[str, Field(pattern=LABEL, max_length=40)]


class OmniModel(Shape):
    """A model made of stages, served behind one OpenAI-compatible address."""

    api_version: Literal["omnistage.dev/v1alpha1"]
    kind: Literal["OmniModel"]
    metadata: ModelMetadata
    spec: OmniModelSpec
