"""A client that stops reading, against the real service and a scripted engine."""

import asyncio
from unittest.mock import patch

import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated import trtllm_service_pb2_grpc as rpc

from kvrelay.config.settings import Settings
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.grpc.served import Served
from kvrelay.server.grpc.smg.service import add_services
from tests.support.grpc_server import failure_of
from tests.support.scripted import ScriptedEngine

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]


def test_its_request_is_dropped_and_it_is_told_why(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.server.grpc.calls.WRITE_TIMEOUT_S", 0.2)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    settings = Settings(model=str(tmp_path))
    with patch("kvrelay.frontend.frontend.EngineClient", ScriptedEngine):
        frontend = Frontend(settings)
    frontend.engine.script = [3] * 3000
    request = pb.GenerateRequest(
        request_id="x" * 1000, tokenized={"input_token_ids": [3]}, max_tokens=4000, streaming=True
    )

    async def scenario():
        dropped = asyncio.Event()
        frontend.engine.abort = lambda request_id: dropped.set()
        server = grpc.aio.server()
        add_services(Served(frontend, settings, "model", "127.0.0.1:0"), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            with grpc.insecure_channel(f"127.0.0.1:{port}", SMALL_WINDOW) as channel:
                responses = await asyncio.to_thread(rpc.TrtllmServiceStub(channel).Generate, request, timeout=60)
                await asyncio.wait_for(dropped.wait(), 30)
                return await asyncio.to_thread(failure_of, responses)
        finally:
            await server.stop(None)

    assert asyncio.run(scenario()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "the client read nothing for 0.2 s")
