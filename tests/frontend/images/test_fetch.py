"""Fetching, against two small hosts on loopback."""

import asyncio
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.images.fetch import Fetcher
from kvrelay.frontend.images.prompter import load_image_prompter
from tests.support.images import IMAGE_TOKEN, file_of, picture

PNG = file_of(picture())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, query = self.path.partition("?")
        with suppress(ConnectionError):
            match route:
                case "/picture":
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + PNG)
                case "/redirect":
                    self.wfile.write(f"HTTP/1.0 302 Found\r\nLocation: {query or route}\r\n\r\n".encode())
                case "/endless":
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                    while True:
                        self.wfile.write(bytes(1 << 16))
                case "/dripping-headers":
                    self.wfile.write(b"HTTP/1.0 200 OK\r\nNote: ")
                    while not self.server.closing.wait(0.02):
                        self.wfile.write(b"a")
                case "/missing":
                    self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")


@pytest.fixture
def start_host():
    hosts = []

    def start():
        host = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        host.asked, host.closing, host.address = [], threading.Event(), f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        hosts.append(host)
        return host

    yield start
    for host in hosts:
        host.closing.set()
        host.shutdown()
        host.server_close()


def fetch(allowed, url):
    return Fetcher(allowed).fetch(url, max_bytes=1 << 20, timeout_s=60)


def test_a_fetched_image_is_the_same_as_a_sent_one_even_from_a_running_loop(vlm, start_host):
    host = start_host()
    prompter = load_image_prompter(vlm, ["127.0.0.1"])

    async def expand(source):
        return prompter.expand([IMAGE_TOKEN], [source])

    assert asyncio.run(expand(f"http://{host.address}/redirect?/picture")) == asyncio.run(expand(PNG))


def test_only_listed_hosts_are_asked_by_a_url_or_by_a_redirect(start_host):
    listed, other = start_host(), start_host()
    for allowed, url in [
        ([], f"http://{other.address}/picture"),
        ([listed.address], f"http://{other.address}/picture"),
        ([listed.address], f"http://{listed.address}@{other.address}/picture"),
        ([listed.address], f"http://{listed.address}/redirect?http://{other.address}/picture"),
    ]:
        with pytest.raises(RequestError, match=f"{other.address}' is not in the server's allowed_media_hosts"):
            fetch(allowed, url)
    assert other.asked == []

    assert fetch([listed.address, other.address], url) == PNG


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/missing", "status 404"),
        ("/endless", "larger than 1"),
        ("/redirect", "redirects more than 3 times"),
        ("/redirect?ftp://{address}/picture", "must be http: or https:"),
        ("/hangs-up", "cannot be fetched"),
        ("/new\nline", "cannot be fetched"),
    ],
)
def test_a_host_that_misbehaves_is_the_requests_error(path, words, start_host):
    host = start_host()
    with pytest.raises(RequestError, match=words):
        fetch([host.address], f"http://{host.address}{path.format(address=host.address)}")


def test_a_host_that_never_pauses_and_never_finishes_meets_the_deadline(vlm, start_host, monkeypatch):
    monkeypatch.setattr("kvrelay.frontend.images.fetch.FETCH_TIMEOUT_S", 0.3)
    host = start_host()
    with pytest.raises(RequestError, match=r"may take 0\.3 s"):
        load_image_prompter(vlm, [host.address]).expand([IMAGE_TOKEN], [f"http://{host.address}/dripping-headers"])


@pytest.mark.parametrize("entry", ["https://example.com", "*.example.com", "example.com/images", "", "a@example.com"])
def test_an_entry_that_is_not_a_host_is_refused(entry):
    with pytest.raises(ConfigError, match="HOST or HOST:PORT"):
        Fetcher([entry])
