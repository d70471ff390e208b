"""Estimates the memory that sending a request's media to stages takes, for the master's budget."""

from collections.abc import Callable, Sequence

from omnistage_api.graph import Stage
from omnistage_runtime.master.scheduling.request import InferenceRequest


def packed_bytes(request: InferenceRequest, graph: Callable[[], Sequence[Stage]]) -> int:
    """Returns the size of the copies of a request's media that are made to send it to stages."""
    size = 0
    for chunk in request.inputs:
        size += 0 if chunk.audio is None else chunk.audio.samples.nbytes
        size += 0 if chunk.image is None else chunk.image.nbytes
        size += 0 if chunk.video is None else chunk.video.frames.nbytes
    history = {"audio": 0, "image": 0, "video": 0}
    for message in request.messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            history["audio"] += part["audio"].samples.nbytes if part.get("audio") else 0
            history["image"] += part["image"].nbytes if "image" in part else 0
            history["video"] += part["video"].frames.nbytes if "video" in part else 0
    for kind, total in history.items():
        size += total and total * sum(kind in stage.takes for stage in graph())
    return size
