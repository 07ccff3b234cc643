"""Certificates for the HTTPS servers that tests start on the loopback address."""

import ssl
import subprocess


def issue(directory, version):
    """Writes new files and then swaps the link `tls.crt`, as the kubelet does. Returns a context that trusts them."""
    (new := directory / version).mkdir()
    files = ["-keyout", new / "tls.key", "-out", new / "tls.crt", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=webhook", *files]
    subprocess.run(command, check=True, capture_output=True)
    (directory / "link").symlink_to(new / "tls.crt")
    (directory / "link").replace(directory / "tls.crt")
    return ssl.create_default_context(cafile=new / "tls.crt")
