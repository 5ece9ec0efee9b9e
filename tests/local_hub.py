"""A stand-in for the Hugging Face hub on loopback, which serves folders and notes each request."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


@contextmanager
def local_hub(name, revisions):
    """`revisions` has a folder for each branch. Gives the address and the list of requests."""
    requests, commits = [], {commit_of(revision): folder for revision, folder in revisions.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlparse(self.path).path
            requests.append(f"{self.command} {path}")
            action, revision, *file = [*path.partition(f"/{name}/")[2].split("/"), "main"]
            commit = revision if revision in commits else commit_of(revision)
            if not action or commit not in commits:
                return self.answer(
                    b"{}", 404, {"X-Error-Code": "RevisionNotFound" if action else "RepoNotFound"}
                )
            files = {each.name: each.read_bytes() for each in commits[commit].iterdir()}
            if action == "resolve" and file[0] not in files:
                return self.answer(b"{}", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            if action == "resolve":
                content = files[file[0]]
                return self.answer(
                    content, 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
                )
            tree = [
                {"type": "file", "path": each, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for each, content in files.items()
            ]
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            self.answer(json.dumps(tree if action == "tree" else info).encode(), 200, {})

        do_HEAD = do_GET

        def answer(self, body, status, headers):
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
