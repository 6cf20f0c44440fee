"""A hub on localhost, which speaks as much of the protocol as huggingface_hub's client uses."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

TOKEN = "hf_stand_in"
_REPOSITORY = "([^/]+/[^/]+)"


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files, ref="main"):
        sha = hashlib.sha1(repr([len(self.commits), files]).encode()).hexdigest()
        self.commits[sha] = {**self.commits.get(self.refs.get(ref), {}), **files}
        self.refs[ref] = sha
        return sha


class Refusal(Exception):
    """Its arguments are a status, and the header X-Error-Code."""


class Hub(ThreadingHTTPServer):
    """`outage` is a status for every request, or 0 to hang up. `on_upload` runs before a commit."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.received = {}, {}, b""
        self.outage, self.on_upload = None, lambda: None

    def add(self, name, files, **settings):
        self.repositories[name] = repository = Repository(**settings)
        repository.commit({".gitattributes": b"*.safetensors filter=lfs\n", **files})
        return repository


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received += self.body
        if self.server.outage == 0:
            return
        self.extra, status = {}, 200
        try:
            answer = self.answer()
        except Refusal as refusal:
            status, self.extra["X-Error-Code"] = refusal.args
            answer = {"error": refusal.args[1]}
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.extra}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def answer(self):
        if self.server.outage == 200:
            return b"<html>Log in to use this network.</html>"
        if self.server.outage:
            raise Refusal(self.server.outage, "Unavailable")
        for pattern, method in {
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            f"/api/models/{_REPOSITORY}(?:/revision/(.+))?": self.info,
            f"/api/models/{_REPOSITORY}/preupload/main": self.preupload,
            f"/api/models/{_REPOSITORY}/commit/main": self.commit,
            f"/{_REPOSITORY}.git/info/lfs/objects/batch": self.batch,
            "/storage/(.+)": self.store,
            f"/{_REPOSITORY}/resolve/([^/]+)/(.+)": self.resolve,
        }.items():
            if found := re.fullmatch(pattern, urlsplit(self.path).path):
                return method(*(unquote(each) for each in found.groups() if each))
        raise Refusal(404, "NoSuchRoute")

    @property
    def is_known(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def find(self, name, revision="main"):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not self.is_known):
            raise Refusal(404 if self.is_known else 401, "RepoNotFound")
        if (sha := repository.refs.get(revision, revision)) not in repository.commits:
            raise Refusal(404, "RevisionNotFound")
        return repository, sha

    def info(self, name, revision="main"):
        repository, sha = self.find(name, revision)
        siblings = [{"rfilename": each} for each in repository.commits[sha]]
        return {"id": name, "sha": sha, "private": repository.private, "siblings": siblings}

    def resolve(self, name, revision, file):
        repository, sha = self.find(name, revision)
        if repository.gated:
            raise Refusal(403, "GatedRepo")
        if (content := repository.commits[sha].get(file)) is None:
            raise Refusal(404, "EntryNotFound")
        self.extra = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return content

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if not self.is_known:
            raise Refusal(401, "Invalid username or password.")
        if asked["organization"] != "me":
            raise Refusal(403, "You don't have the rights to create a model under this namespace")
        if name not in self.server.repositories:
            self.server.add(
                name, {}, private=asked.get("private", asked.get("visibility") == "private")
            )
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        if "license: [" in json.loads(self.body)["content"]:
            raise Refusal(400, "InvalidYaml")
        return {}

    def preupload(self, name):
        ignored = self.find(name)[0].files.get(".gitignore", b"").decode().split()
        return {
            "files": [
                {
                    "path": (path := each["path"]),
                    "uploadMode": "lfs" if path.endswith(".safetensors") else "regular",
                    "shouldIgnore": any(fnmatch(path, glob) for glob in ignored),
                }
                for each in json.loads(self.body)["files"]
            ]
        }

    def batch(self, _):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.server.url}/storage/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        self.server.large_files[oid] = self.body
        return {}

    def commit(self, name):
        self.server.on_upload()
        repository, head = self.find(name)
        header, *entries = (json.loads(line)["value"] for line in self.body.splitlines())
        if header.get("parentCommit", head) != head:
            raise Refusal(412, "A commit has happened since")
        large = self.server.large_files
        sha = repository.commit(
            {
                x["path"]: large[x["oid"]] if "oid" in x else base64.b64decode(x["content"])
                for x in entries
            }
        )
        return {"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha}


@contextmanager
def serving(home):
    """Yield a hub, which is the only one that the client knows. Its caches are in `home`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, name, value)
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("NO_PROXY", "127.0.0.1")
        assert huggingface_hub.HfApi().endpoint == hub.url
        try:
            yield hub
        finally:
            hub.shutdown()
