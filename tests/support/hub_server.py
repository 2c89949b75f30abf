"""The calls of the Hugging Face hub's protocol that a download needs, on loopback, for the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "ab" * 20


@contextmanager
def serving_hub(workspace, repositories):
    """`repositories` has each one's files by name, under "owner/name" or "datasets/owner/name". Yields the downloads."""
    downloaded = []

    def answer(path):
        """The body, or None, and the name of the file if it is one."""
        path = path.partition("?")[0]
        if match := re.fullmatch(r"/(.+)/resolve/[^/]+/(.+)", path):
            return repositories.get(match[1], {}).get(match[2]), match[2]
        match = re.fullmatch(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(/.*)?", path)
        if not match or (files := repositories.get(match[1])) is None:
            return None, None
        if (match[2] or "").startswith("/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(data)} for name, data in files.items()
            ]
            return json.dumps(tree).encode(), None
        siblings = [{"rfilename": name} for name in files]
        return json.dumps({"id": match[1], "sha": COMMIT, "siblings": siblings}).encode(), None

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            body, name = answer(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", len(body or b""))
            self.send_header("ETag", _tag((name or "").encode() + (body or b"")))
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET" and body is not None:
                downloaded.extend(filter(None, [name]))
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        workspace.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(workspace.path / "hf"),
        }
        workspace.env["HF_HUB_CACHE"] = str(workspace.path / "hf/hub")
        yield downloaded
        server.shutdown()


def _tag(data):
    return hashlib.sha1(data).hexdigest()
