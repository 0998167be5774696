import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        count = body["max_tokens"] - self.server.tokens_short
        chunks = [{"choices": [{"text": "", "token_ids": [7]}]}] * count
        chunks.append({"choices": [], "usage": {"prompt_tokens": len(body["prompt"]), "completion_tokens": count}})
        self._answer(self.server.status, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_server():
    """Starts servers that are not kvrelay. They keep the requests' `bodies`, and every token they give is 7."""
    servers = []

    def start(status=200, tokens_short=0):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.bodies, server.status, server.tokens_short = [], status, tokens_short
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
