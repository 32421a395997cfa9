"""A real registry on loopback. It wants a password, and redirects blobs to another host."""

import base64
import json
import socket
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from .user import eventually

USER, PASSWORD = "reader", "correct horse"


class _Handler(SimpleHTTPRequestHandler):
    """The host of the blobs. As a proxy, it notes where a client wants to go, and refuses."""

    def do_GET(self):
        self.server.seen.append(dict(self.headers))
        if self.server.failures:
            self.server.failures -= 1
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            self.connection.close()
            self.close_connection = True
        else:
            super().do_GET()

    def copyfile(self, source, target):
        """A long blob stops after its first MiB while `flows` is clear."""
        if target.write(source.read(1 << 20)) == 1 << 20:
            self.server.flows.wait()
        super().copyfile(source, target)

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        self.send_error(403)

    def log_message(self, *_):
        pass


class Registry:
    def __init__(self, address, storage, blobs):
        self.address = address
        self.storage = storage
        self.blobs = blobs
        self.proxy = "http://{}:{}".format(*blobs.server_address)

    def push(self, source, name, *options):
        access = ["--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"]
        target = f"docker://{self.address}/{name}"
        subprocess.run(["skopeo", "copy", "-q", *access, *options, source, target], check=True)

    @property
    def credentials(self):
        """What `docker login` would write."""
        secret = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        return json.dumps({"auths": {self.address: {"auth": secret}}})

    def log_in(self, user):
        user.write(".docker/config.json", self.credentials)

    def mirror_docker_hub(self, user):
        """Short names then mean this registry, and the proxy refuses any other."""
        user.env |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), self.proxy)
        user.env |= dict.fromkeys(("no_proxy", "NO_PROXY"), "")
        mirror = f'[[registry]]\nprefix="docker.io"\nlocation="{self.address}"\ninsecure=true\n'
        user.write(".config/containers/registries.conf", mirror)
        self.log_in(user)


@contextmanager
def running(directory):
    (storage := directory / "storage").mkdir(parents=True)
    blobs = ThreadingHTTPServer(("127.0.0.2", 0), partial(_Handler, directory=storage))
    blobs.seen, blobs.tunnels, blobs.failures = [], [], 0
    blobs.flows = threading.Event()
    blobs.flows.set()
    reserved = socket.socket()  # it does not listen, so the registry can, and no other test
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    address = reserved.getsockname()
    registry = Registry("{}:{}".format(*address), storage, blobs)
    subprocess.run(["htpasswd", "-Bbc", directory / "users", USER, PASSWORD], check=True)
    settings = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": registry.address},
        "auth": {"htpasswd": {"realm": "test", "path": str(directory / "users")}},
        "middleware": {"storage": [{"name": "redirect", "options": {"baseurl": registry.proxy}}]},
    }
    (directory / "config.yml").write_text(json.dumps(settings))
    threading.Thread(target=blobs.serve_forever, args=[0.05]).start()

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(address)

    with blobs, subprocess.Popen(["docker-registry", "serve", directory / "config.yml"]) as server:
        try:
            with reserved:
                eventually(listens)
            yield registry
        finally:
            blobs.flows.set()
            server.kill()
            blobs.shutdown()
