import pytest

from support.proxy import running_proxy


@pytest.fixture
def proxy(minio, bucket, s3_timing, monkeypatch):
    """A proxy before `bucket`. Each test has its own, since an earlier test's store may still be sending probes."""
    with running_proxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
