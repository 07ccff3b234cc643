"""A real MinIO on a loopback port."""

import os
import secrets
import socket
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager

from support import rig

KEYS = {"AWS_ACCESS_KEY_ID": "milepost", "AWS_SECRET_ACCESS_KEY": "milepost-test"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running_minio(home, tls=False, **settings):
    """Yields its URL. With TLS, its self-signed certificate is `home/public.crt`. `settings` are variables."""
    address = f"127.0.0.1:{free_port()}"
    url, trust = f"http{'s' * tls}://{address}", None
    if tls:
        subject = ["-subj", "/CN=minio", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", home / "private.key", "-out", home / "public.crt"]
        subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], check=True)
        trust = ssl.create_default_context(cafile=home / "public.crt")
    user = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    quiet = {"HOME": str(home), "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
    command = [rig.tool("s3/bin/minio"), "server", "--quiet", "--certs-dir", home, "--address", address, home / "data"]

    def answers():
        try:
            return urllib.request.urlopen(f"{url}/minio/health/cluster", timeout=2, context=trust).status == 200
        except OSError:
            return False

    with subprocess.Popen(command, env=os.environ | user | quiet | settings, stdout=subprocess.DEVNULL) as server:
        try:
            rig.wait_for(answers, "MinIO to start")
            yield url
        finally:
            server.kill()


def signed(method, url, headers=None, body=b""):
    """The headers of this request by the server's root user."""
    # Not at the top, so that the GPU's tests run on a machine without boto3.
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)


def ask(method, url):
    """Without boto3, whose first client costs more than most tests do."""
    return urllib.request.urlopen(urllib.request.Request(url, headers=signed(method, url), method=method))


def new_bucket(url):
    ask("PUT", f"{url}/{(name := f'test-{secrets.token_hex(6)}')}").close()
    return name
