"""A server that speaks just enough of the protocol, and fails in whichever way a test asks."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from prometheus_client.parser import text_string_to_metric_families

PATIENCE_S = 60


class MockServer(ThreadingHTTPServer):
    """Its replies' text is its name. `behave` answers each generation request; see the methods of `Handler`."""

    def __init__(self, name, behave, address=("127.0.0.1", 0)):
        super().__init__(address, Handler)
        self.name, self.behave, self.health = name, behave, 200
        self.url = f"http://{address[0]}:{self.server_port}"
        self.requests, self.released, self.num_left = [], [], 0
        self.may_go_on = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    @property
    def ticket(self):
        return {"request_type": "generation_only", "encoded_opaque_state": f"ticket of {self.name}"}

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/health":
            self.send_json({"path": self.path})
        elif self.server.health is None:
            self.connection.recv(1)
        else:
            self.send_json({}, self.server.health)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/release_handoff":
            self.server.released.append((self.body["disaggregated_params"], self.headers["authorization"]))
            self.send_json({})
        else:
            self.server.requests.append(self)
            with suppress(ConnectionError):
                self.server.behave(self)

    def answer(self):
        if self.body.get("stream"):
            self.begin_stream(self.token())
            self.end_stream()
        elif self.body.get("disaggregated_params") == {"request_type": "context_only"}:
            self.send_json({"choices": [{"disaggregated_params": self.server.ticket}], "usage": self.usage(64)})
        else:
            self.send_json(self.token() | {"usage": self.usage(0)})

    def hang(self):
        """Until the router leaves."""
        self.connection.settimeout(PATIENCE_S)
        with suppress(ConnectionError):
            self.connection.recv(1)
        self.server.num_left += 1

    def hang_after_a_token(self):
        self.begin_stream(self.token())
        self.hang()

    def pause_after_a_token(self):
        self.begin_stream(self.token())
        assert self.server.may_go_on.wait(PATIENCE_S)
        self.end_stream()

    def drop(self):
        self.connection.shutdown(socket.SHUT_RDWR)

    def refuse(self, status, param=None):
        self.send_json({"error": {"message": f"{self.server.name} says no", "param": param, "code": "no"}}, status)

    def token(self):
        return {"choices": [{"text": self.server.name}]}

    def usage(self, cached_tokens):
        return {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached_tokens}}

    def begin_stream(self, *events):
        self.send_head(200, {"content-type": "text/event-stream"})
        self.send_events(*events)

    def end_stream(self):
        self.send_events({"choices": [], "usage": self.usage(0)})
        self.wfile.write(b"data: [DONE]\r\n\r\n")

    def send_events(self, *events):
        for byte in b"".join(b": a comment\r\ndata: %b\r\n\r\n" % json.dumps(event).encode() for event in events):
            self.wfile.write(bytes([byte]))

    def send_json(self, document, status=200):
        self.send_head(status, {"content-type": "application/json"})
        self.wfile.write(json.dumps(document).encode())

    def send_head(self, status, headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def refusing(status, param=None):
    return lambda handler: handler.refuse(status, param)


class RouterClient(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=PATIENCE_S, trust_env=False, verify=False)

    def complete(self, headers=None, **fields):
        return self.post("/v1/completions", json={"prompt": "hi", **fields}, headers=headers)

    def who_answers(self, headers=None, **fields):
        return documents(self.complete(headers, **fields))[0]["choices"][0]["text"]

    def open_request(self, **fields):
        """A socket that has sent a request. Closing it is how a client leaves."""
        body = json.dumps({"prompt": "hi", **fields}).encode()
        connection = socket.create_connection((self.base_url.host, self.base_url.port), PATIENCE_S)
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        return connection

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples
        )
        return sum(
            s.value for s in samples if s.name == f"kvrelay_router_{name}" and labels.items() <= s.labels.items()
        )


def documents(response):
    """A whole reply's one, or a stream's events."""
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["content-type"]:
        return [response.json()]
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def read_until(connection, text):
    seen = b""
    while text not in seen:
        seen += (piece := connection.recv(65536))
        assert piece, seen
    return seen
