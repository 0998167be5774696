"""A gRPC server, through the published stubs."""

import grpc
import pytest
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

from tests.support.servers import start_server

CONTEXT = 131072
ENDLESS = CONTEXT - 4096
"""A `max_tokens` that outlasts any test."""


class GrpcServer:
    def __init__(self, cluster, model, *flags, **settings):
        cluster.environment["OMP_NUM_THREADS"] = "1"  # a tiny model gains nothing from more
        self.server = start_server(cluster, model, "--grpc", *flags, **settings)
        self.process = self.server.process
        options = [("grpc.max_reconnect_backoff_ms", 200), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(self.server.url.removeprefix("http://"), options)
        self.stub = TrtllmServiceStub(self.channel)

    def wait_ready(self):
        self.process.wait_until(lambda: self.health() == "OK")
        return self

    def health(self):
        try:
            return self.stub.HealthCheck(pb.HealthCheckRequest(), timeout=30).status
        except grpc.RpcError:
            return None

    def generate(self, prompt, max_tokens=8, metadata=None, **fields):
        """The responses, as they come. Greedy and past EOS, unless `fields` say otherwise."""
        fields = {"tokenized": {"input_token_ids": prompt}, "max_tokens": max_tokens, "ignore_eos": True, **fields}
        return self.stub.Generate(pb.GenerateRequest(**fields), timeout=120, metadata=metadata)

    def complete(self, *arguments, **fields):
        [response] = self.generate(*arguments, **fields)
        return response.complete


def chunks_of(responses, index=0):
    return [each.chunk for each in responses if each.HasField("chunk") and each.chunk.sequence_index == index]


def streamed_tokens(responses, index=0):
    return [token for chunk in chunks_of(responses, index) for token in chunk.token_ids]


def failure_of(responses):
    """The status that ends a stream."""
    with pytest.raises(grpc.RpcError) as caught:
        list(responses)
    return caught.value.code(), caught.value.details()
