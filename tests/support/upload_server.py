"""The calls of the Hugging Face hub's protocol that an upload needs, on loopback, for the real client.

Weights go by Git LFS. The client's other transport, Xet, is turned off, since its server is not published.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

OWNER, WRITE_TOKEN, READ_TOKEN = "ada", "hf_may_write", "hf_may_read"

_ROLES = {f"Bearer {WRITE_TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}
_LICENSES = ("apache-2.0", "mit", "other")
_NOT_FOUND = 404, {"error": "Repository not found"}


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)


class Hub:
    def __init__(self, url):
        self.url, self.repositories, self._objects = url, {}, {}

    def answer(self, method, path, role, body):
        """The status and the JSON of the reply."""
        if method == "PUT":
            self._objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if role is None:
            return 401, {"error": "Invalid username or password."}
        if path == "/api/whoami-v2":
            return 200, {"name": OWNER, "orgs": [], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            problems = _card_problems(json.loads(body)["content"])
            return 400 if problems else 200, {"errors": [{"message": each} for each in problems], "warnings": []}
        if path == "/api/repos/create":
            return self._create(role, **json.loads(body))
        name, action = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+).*)?", path).groups()
        if (repository := self.repositories.get(name)) is None:
            return _NOT_FOUND
        if method == "GET":
            siblings = [{"rfilename": file} for file in repository.files]
            return 200, {"id": name, "sha": "ab" * 20, "private": repository.private, "siblings": siblings}
        if role != "write":
            return 403, {"error": "You don't have the rights to write here."}
        if action == "commit":
            return self._commit(name, map(json.loads, body.splitlines()))
        if action == "preupload":
            modes = {
                file["path"]: "lfs" if _is_large(file["path"]) else "regular" for file in json.loads(body)["files"]
            }
            return 200, {
                "files": [{"path": file, "uploadMode": mode, "shouldIgnore": False} for file, mode in modes.items()]
            }
        upload = {"actions": {"upload": {"href": f"{self.url}/objects"}}}
        return 200, {"transfer": "basic", "objects": [each | upload for each in json.loads(body)["objects"]]}

    def _create(self, role, name, organization, visibility="public"):
        if role != "write" or organization != OWNER:
            return 403, {"error": f'You don\'t have the rights to create a model under the namespace "{organization}"'}
        url = {"url": f"{self.url}/{OWNER}/{name}"}
        if f"{OWNER}/{name}" in self.repositories:
            return 409, url | {"error": "You already created this model repo"}
        self.repositories[f"{OWNER}/{name}"] = Repository(private=visibility == "private")
        return 200, url

    def _commit(self, name, lines):
        files = dict(self.repositories[name].files)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file" and not _is_large(value["path"]):
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in self._objects:
                files[value["path"]] = self._objects[value["oid"]]
            elif kind == "deletedFile" and value["path"] in files:
                del files[value["path"]]
            elif kind != "header":
                return 422, {"error": f"Your push was rejected because of {value['path']}"}
        self.repositories[name].files = files
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'cd' * 20}", "commitOid": "cd" * 20}


def _is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def _card_problems(card):
    metadata, problems = yaml.safe_load(card.split("---")[1]), []
    if metadata.get("license", "mit") not in _LICENSES:
        problems.append(f'"license" must be one of {_LICENSES}')
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", metadata.get("base_model", "a/b")):
        problems.append('"base_model" is not valid. Use a model id.')
    return problems


@contextmanager
def accepting_uploads(workspace):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, role = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                _ROLES.get(self.headers["Authorization"]),
            )
            status, reply = hub.answer(self.command, self.path.partition("?")[0], role, body)
            self.send_response(status)
            if (status, reply) == _NOT_FOUND:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(text := json.dumps(reply).encode()))
            self.end_headers()
            self.wfile.write(text)

        do_POST = do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub = Hub(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        workspace.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(workspace.path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        workspace.env |= {"HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield hub
        server.shutdown()
