"""mirror FOLDER: serves FOLDER/OWNER/MODEL/COMMIT/… as the Hugging Face hub would."""

import hashlib
import sys
from pathlib import Path

from aiohttp import web

routes = web.RouteTableDef()


def snapshot(request: web.Request) -> Path:
    for folder in Path(sys.argv[1]).glob("{owner}/{model}/*".format_map(request.match_info)):
        return folder
    raise web.HTTPUnauthorized(headers={"X-Error-Code": "RepoNotFound"})


def identifier(file: Path) -> str:
    return hashlib.sha1(bytes(file)).hexdigest()


@routes.get("/api/models/{owner}/{model}/revision/{revision}")
async def revision(request: web.Request) -> web.Response:
    name = "{owner}/{model}".format_map(request.match_info)
    return web.json_response({"id": name, "sha": snapshot(request).name})


@routes.get("/api/models/{owner}/{model}/tree/{revision}")
async def tree(request: web.Request) -> web.Response:
    folder = snapshot(request)
    entries = [
        {
            "type": "file",
            "path": str(f.relative_to(folder)),
            "size": f.stat().st_size,
            "oid": identifier(f),
        }
        for f in folder.rglob("*")
        if f.is_file()
    ]
    return web.json_response(entries)


@routes.get("/{owner}/{model}/resolve/{revision}/{file:.+}")
async def resolve(request: web.Request) -> web.FileResponse:
    folder = snapshot(request)
    file = folder / request.match_info["file"]
    headers = {"X-Repo-Commit": folder.name, "X-Linked-Etag": f'"{identifier(file)}"'}
    return web.FileResponse(file, headers=headers)


app = web.Application()
app.add_routes(routes)
web.run_app(app, port=8080)
