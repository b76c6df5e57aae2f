"""Proxies, certificates and logging of the HTTP client, against servers on loopback."""

import logging
import os
import ssl
import subprocess

import pytest

import timetravel.client
from tests.monitoring.notifications.receivers import receiver
from tests.support.servers import program
from timetravel.client.http import Unreachable, request


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def post(url, timeout=30):
    with request(url, b"{}", {}, timeout) as reply:
        return reply.status_code


def test_the_environment_names_the_proxy_and_the_hosts_that_skip_it(monkeypatch):
    with receiver() as proxy, receiver() as hook:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.server_port}")
        post(hook.url)
        monkeypatch.setenv("NO_PROXY", "fd00::/8, 127.0.0.1")
        post(hook.url)
    assert [path for path, _, _ in proxy.requests] == [hook.url]
    assert [path for path, _, _ in hook.requests] == ["/hook/path-secret"]


def test_a_certificate_is_checked_against_the_systems_authorities(tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hook -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run([program("openssl"), *make.split(), *names], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    with receiver(tls=context) as hook:
        with pytest.raises(Unreachable, match="certificate verify failed"):
            post(hook.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert post(hook.url) == 200


def test_neither_the_log_nor_an_error_has_the_address(caplog):
    caplog.set_level(logging.DEBUG)
    with receiver() as hook:
        assert post(hook.url) == 200
        hook.responsive.clear()
        with pytest.raises(Unreachable, match=r"^no answer within 0\.1 seconds$"):
            post(hook.url, timeout=0.1)
    with pytest.raises(Unreachable, match=r"^Connection refused$"):
        post(hook.url)
    assert "path-secret" not in caplog.text


def test_every_exported_name_loads():
    for name in timetravel.client.__all__:
        assert getattr(timetravel.client, name).__name__ == name
