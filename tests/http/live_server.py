"""The server that the tests of live captions, early answers and streamed speech share."""

import json
import re
import urllib.request
from contextlib import contextmanager

from tests.http.assistant import MODEL
from tests.serving import omnimodel, serving


@contextmanager
def serve_live_engines(folder):
    def stage(name, **more):
        return {"name": name, "engine": f"tests.http.live_engines:{name.title()}", **more}

    manifest = omnimodel(
        stage("listen", takes=["audio"], maxConcurrency=1),
        stage("think", colocateWith="listen"),
        stage("speak", gives=["audio"], colocateWith="listen", maxConcurrency=1),
        name=MODEL,
    )
    journal = folder / "journal"
    journal.touch()
    with serving(manifest, env={"JOURNAL": str(journal)}) as server:
        server.journal = Journal(journal)
        yield server


class Journal:
    def __init__(self, path):
        self._path = path

    def clear(self):
        self._path.write_text("")

    def texts(self, stage, event):
        lines = map(json.loads, self._path.read_text().split("\n")[:-1])
        return [line[2] for line in lines if line[:2] == [stage, event]]


def reserved_bytes(server):
    with urllib.request.urlopen(f"{server.admin_url}/metrics") as response:
        metrics = response.read().decode()
    return sum(map(float, re.findall(r"(?m)^\w+memory_reserved_bytes\S* (\S+)", metrics)))
