"""`python3 -m omnistage_runtime master | stage | fetch | ready SOCKET`"""

import os
import socket
import sys


def main(arguments: list[str]) -> None:
    match arguments:
        case ["master" | "stage" | "fetch" as role]:
            _serve(role)
        case ["ready", path]:
            with socket.socket(socket.AF_UNIX) as probe:
                sys.exit(1 if probe.connect_ex(path) else 0)
        case _:
            sys.exit(f"usage: {__doc__}")


def _serve(role: str) -> None:
    # Imported here, so that a probe starts quickly and a replica never loads the HTTP server.
    import gc
    import logging
    import resource
    import signal

    import msgspec
    import uvloop

    from omnistage_api.launch import (
        LAUNCH_VARIABLE,
        NAMESPACE_VARIABLE,
        Launch,
        MasterLaunch,
        ReplicaLaunch,
    )
    from omnistage_api.logs import configure_logs
    from omnistage_runtime.process import exit_now, first_cause, request_id, write_termination_log

    if LAUNCH_VARIABLE not in os.environ:
        sys.exit(f"{LAUNCH_VARIABLE} is not set: start a model with `omnistage run FILE`")
    settings = os.environ[LAUNCH_VARIABLE]
    # PID 1 ignores SIGTERM by default. A fetch that is cut short must not look complete.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143 if role == "fetch" else 0))
    if role != "master" and NAMESPACE_VARIABLE in os.environ:
        os.umask(0o002)  # Pods that share a cache may differ in their user, as on OpenShift.
    if os.environ.get("HF_ENDPOINT"):
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # as in weights/hub.py, for subprocesses
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16) if most > 0 else 2**13, most))
    gc.set_threshold(5000)  # the default of 700 rescans the open requests too often
    # After each system call or torch operation, a thread may wait this long to get the GIL back.
    sys.setswitchinterval(0.001)
    configure_logs("omnistage_runtime", request_id)

    async def serve() -> None:
        try:
            if role == "master":
                from omnistage_runtime.master.server import Server

                await Server(msgspec.json.decode(settings, type=MasterLaunch)).run()
            elif role == "fetch":
                from omnistage_runtime.stage.prefetch import fetch_ahead

                exit_now(await fetch_ahead(msgspec.json.decode(settings, type=ReplicaLaunch)))
            else:
                from omnistage_runtime.stage.replica import serve_replica

                await serve_replica(msgspec.json.decode(settings, type=ReplicaLaunch))
        except Exception as error:
            logging.getLogger("omnistage_runtime").exception("the %s failed and is exiting", role)
            write_termination_log(
                msgspec.json.decode(settings, type=Launch), str(first_cause(error))
            )
            exit_now(1)
        exit_now(0)

    uvloop.run(serve())


if __name__ == "__main__":
    main(sys.argv[1:])
