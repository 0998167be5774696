"""An OpenEngine server, through a client that is generated from the protocol's own files."""

import importlib
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.servers import MODEL_NAME, start_server

PROTO_VARIABLE = "KVRELAY_OPENENGINE_PROTO"
"""Names the `proto` folder of the repository ai-dynamo/openengine."""


def generate_bindings(folder):
    """Gives every name that the bindings define, and the folder."""
    if not (root := os.environ.get(PROTO_VARIABLE)):
        pytest.skip(f"{PROTO_VARIABLE} is not set")
    files = sorted(Path(root).resolve().glob("openengine/v1/*.proto"))
    outputs = f"--python_out={folder}", f"--grpc_python_out={folder}"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{Path(root).resolve()}", *outputs, *files], check=True
    )
    sys.path.append(str(folder))
    modules = [importlib.import_module(f"openengine.v1.{path.stem}") for path in folder.glob("openengine/v1/*.py")]
    names = {name: value for module in modules for name, value in vars(module).items() if name[0].isupper()}
    return SimpleNamespace(**names, folder=folder)


class OpenEngineServer:
    def __init__(self, pb, cluster, model, *flags, **settings):
        path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(pb.folder))))
        cluster.environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        server = start_server(cluster, model, "--grpc-protocol", "openengine", *flags, **settings)
        self.pb, self.process, self.address = pb, server.process, server.url.removeprefix("http://")
        options = [("grpc.max_reconnect_backoff_ms", 200), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(self.address, options)
        self.control, self.inference = pb.ControlStub(self.channel), pb.InferenceStub(self.channel)

    def wait_ready(self):
        self.process.wait_until(lambda: self.health() == "SERVING")
        return self

    def health(self, service="inference"):
        """By gRPC's own health service."""
        try:
            reply = HealthStub(self.channel).Check(HealthCheckRequest(service=service), timeout=30)
        except grpc.RpcError:
            return None
        return HealthCheckResponse.ServingStatus.Name(reply.status)

    def call(self, method, metadata=None, **fields):
        request = getattr(self.pb, f"{method}Request")(**fields)
        return getattr(self.control, method)(request, timeout=120, metadata=metadata)

    def generate(self, prompt, max_tokens=8, metadata=None, **fields):
        """The responses, as they come. Greedy and past EOS, unless `fields` say otherwise."""
        given = {"prompt": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}} if prompt else {}
        fields = {"request_id": uuid.uuid4().hex, "model": MODEL_NAME, **given, **fields}
        fields["sampling"] = {"temperature": 0, **fields.get("sampling", {})}
        fields["stopping"] = {"max_tokens": max_tokens, "ignore_eos": True, **fields.get("stopping", {})}
        return self.inference.Generate(self.pb.GenerateRequest(**fields), timeout=120, metadata=metadata)

    def complete(self, *arguments, **fields):
        return Reply(self.generate(*arguments, **fields))


class Reply:
    """Reads a stream to its end, and holds it to the protocol's rules of order."""

    def __init__(self, responses):
        self.responses, self.finished, self._outputs = list(responses), {}, {}
        *earlier, self.last = self.responses
        assert self.last.HasField("usage") and not any(each.HasField("usage") for each in earlier)
        assert {each.WhichOneof("event") for each in earlier} <= {"prompt", "token", "finished"}
        assert len({each.request_id for each in self.responses}) == 1
        for response in self.responses:
            if (kind := response.WhichOneof("event")) in ("token", "finished"):
                event = getattr(response, kind)
                assert event.HasField("output_index") and event.output_index not in self.finished
                if kind == "finished":
                    self.finished[event.output_index] = event
                else:
                    self._outputs.setdefault(event.output_index, []).append(event)
        self.usage = self.last.usage

    def infos(self, index=0):
        return [token for output in self._outputs.get(index, ()) for token in output.tokens]

    def tokens(self, index=0):
        return [token.token_id for token in self.infos(index)]

    def text(self, index=0):
        return "".join(output.text for output in self._outputs.get(index, ()))
