"""A cloned voice outlives every pod, on a volume and on a real S3 server."""

from functools import partial

import numpy as np

from e2e.cluster.provider import SHARED
from e2e.kubectl import POD_SECURITY, condition, name_of
from e2e.manifests import ONE_MASTER, manifest, omnimodel
from e2e.pods.mimic import SAMPLES
from e2e.shell import until
from e2e.test_weights import start_s3
from tests.http.assistant import from_pcm, wav
from tests.storage import servers

CLIP = np.random.default_rng(0).uniform(-0.5, 0.5, 36_000)
MIMIC = {"name": "speak", "engine": "e2e.pods.mimic:Mimic", "gives": ["audio"]}


def has_ready_master(model):
    return any(condition(pod, "Ready") for pod in model.masters())


def test_a_voice_speaks_through_another_master_after_every_pod_is_replaced(
    cluster, apply, kubectl, cleanup
):
    kubectl("label", "namespace", kubectl.namespace, "--overwrite", f"{POD_SECURITY}=privileged")
    folder = SHARED / kubectl.namespace  # which every node has
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "gate").touch()
    on_volume = {"hostPath": str(folder)}
    models = [apply(omnimodel(MIMIC, name="volume", store=on_volume, master=ONE_MASTER))]
    bucket, endpoint = start_s3(cluster, kubectl, cleanup)
    endpoint = endpoint.replace(":8080", ":8333")  # the server itself, and not its proxy
    kubectl.apply(manifest("v1", "Secret", "s3") | {"stringData": servers.s3_environment(endpoint)})
    in_bucket = {"url": f"s3://{servers.BUCKET}/kept", "secretName": "s3"}
    for_weights = [{"name": "AWS_SECRET_ACCESS_KEY", "value": "another-account"}]
    spec = {"store": in_bucket, "env": for_weights, "master": ONE_MASTER}
    models.append(apply(omnimodel(MIMIC, name="bucket", **spec)))
    # SeaweedFS stalls writes for its first 15 s, but only once a write has created a volume.
    for key in ("creates-a-volume", "waits-for-the-warm-up"):
        bucket.put(key, b"data")

    for model in models:
        voices = model.wait_until_ready().client.audio.voices
        voices.create(name="Ann", consent="c-1", audio_sample=("ann.wav", wav(CLIP, 24_000)))
    assert len(list(folder.glob(f"{kubectl.namespace}/volume/voices/*/*"))) == 1
    assert len(bucket.list(f"kept/{kubectl.namespace}/bucket/voices").collect()) == 1

    old = [name_of(pod) for model in models for pod in (*model.masters(), *model.pods())]
    kubectl("delete", "pod", *old, "--grace-period=1")
    for model in models:
        until(partial(has_ready_master, model), "a new master")
        speech = model.wait_until_ready().client.audio.speech.create(
            model=model.name, input="Hello.", voice="ann", response_format="pcm"
        )
        np.testing.assert_allclose(from_pcm(speech.content), CLIP[:SAMPLES], atol=1e-3)
