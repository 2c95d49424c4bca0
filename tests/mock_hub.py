"""A mock of the hub's API, on loopback, with one repository whose files are in a directory."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import yaml
from huggingface_hub import constants

REPOSITORY = "owner/model"


class MockHubHandler(BaseHTTPRequestHandler):
    """Each connection closes after one response, so each applies a timeout."""

    def send_headers(self, body, status=200, headers=None):
        self.send_response(status)
        common = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in {**common, "X-Repo-Commit": self.server.get_commit(), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def respond_to_read(self):
        path, server = unquote(self.path.partition("?")[0]), self.server
        files = server.read_files()
        file_name = path.partition("/resolve/")[2].partition("/")[2]
        if server.error_code == "RepoNotFound" or (server.error_code and file_name):
            return self.send_headers(b"", 401, {"X-Error-Code": server.error_code})
        if file_name and (content := server.other_cards.get(path.partition("/resolve/")[0][1:])):
            return self.send_headers(content.encode())
        if file_name:
            is_found = REPOSITORY in path and file_name in files
            return self.send_headers(files[file_name]) if is_found else self.send_headers(b"", 404)
        if "/tree/" in path:
            result = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
        else:
            siblings = [{"rfilename": name} for name in files]
            result = {"id": REPOSITORY, "sha": server.get_commit(), "private": server.is_private, "siblings": siblings}
        return self.send_headers(json.dumps(result).encode())

    def do_HEAD(self):
        self.respond_to_read()

    def do_GET(self):
        self.wfile.write(self.respond_to_read())

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status, result = 200, {"url": f"{server.endpoint}/{REPOSITORY}"}
        if server.error_code:
            status = 401
        elif self.path.endswith("/repos/create"):
            if server.is_private is None:
                server.is_private = json.loads(body).get("visibility") == "private"
            else:
                status = 409
        elif self.path.endswith("/validate-yaml"):
            server.card_metadata = yaml.safe_load(json.loads(body)["content"].split("---")[1])
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            result = {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        else:
            header, *operations = map(json.loads, body.splitlines())
            assert header["value"]["parentCommit"] == server.get_commit()
            for operation in operations:
                path = server.repository_directory / operation["value"]["path"]
                if operation["key"] == "deletedFile":
                    path.unlink()
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(base64.b64decode(operation["value"]["content"]))
            server.commit_count += 1
            result = {"commitOid": server.get_commit(), "commitUrl": f"{result['url']}/commit/{server.get_commit()}"}
        self.wfile.write(self.send_headers(json.dumps(result).encode(), status))

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, repository_directory):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repository_directory = repository_directory
        self.error_code = None
        self.is_private = None  # until the repository is created
        self.commit_count = 0
        self.card_metadata = None
        self.other_cards = {}  # the README.md of other repositories, by name

    def get_commit(self):
        return f"{self.commit_count:040x}"

    def read_files(self):
        paths = filter(lambda path: path.is_file(), self.repository_directory.rglob("*"))
        return {path.relative_to(self.repository_directory).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def serve_mock_hub(directory, monkeypatch):
    """Yield the server. huggingface_hub reads its environment on import, so its constants are patched."""
    with MockHub(directory / "repository") as server:
        server.repository_directory.mkdir()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(directory / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield server
        finally:
            server.shutdown()
