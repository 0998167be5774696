"""The checks of `Health`."""

import asyncio
from contextlib import closing

from openengine.v1 import lifecycle_pb2 as pb
from openengine.v1.server_pb2 import ENGINE_ROLE_DECODE, ENGINE_ROLE_PREFILL

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import KvRelayError
from kvrelay.frontend.frontend import CacheOptions, Job
from kvrelay.server.delta_stream import MergedStream
from kvrelay.server.grpc.served import Served
from kvrelay.web.drain import STOP_REASON

PROBE_TIMEOUT_S = 30
_PROBE = Job([0], SamplingParams(max_tokens=1, temperature=0), CacheOptions("kvrelay-probe"))
"""It has a salt, which a server may require."""


async def health(served: Served, request: pb.HealthRequest) -> pb.HealthResponse:
    checks = [_scheduler(served)]
    if request.role in (ENGINE_ROLE_PREFILL, ENGINE_ROLE_DECODE):
        hands_off = served.settings.cache_transceiver_config
        checks.append(_check("role", "NOT_READY", None if hands_off else "this role needs cache_transceiver_config"))
    if request.include_inference_probe and not served.is_down():
        checks.append(_check("inference_probe", "DEGRADED", await _probe(served)))
    state = next((each.state for each in checks if each.state != pb.HEALTH_STATE_READY), pb.HEALTH_STATE_READY)
    if (pool := served.frontend.engine.stats.pool) != "none":  # it has no say in the state, since it costs no answer
        checks.append(_check("kv_pool", "DEGRADED", None if pool == "ok" else "the pool, or a part, is out of use"))
    return pb.HealthResponse(state=state, checks=checks)


def _scheduler(served: Served) -> pb.HealthCheck:
    if served.drain.is_stopping:
        return _check("scheduler", "DRAINING", STOP_REASON)
    return _check("scheduler", "NOT_READY", served.frontend.engine.stop_reason)


def _check(name: str, state_if_faulty: str, fault: str | None) -> pb.HealthCheck:
    return pb.HealthCheck(name=name, state=f"HEALTH_STATE_{state_if_faulty if fault else 'READY'}", message=fault)


async def _probe(served: Served) -> str | None:
    """Gives why no token came."""
    try:
        with closing(MergedStream(served.frontend)) as deltas:
            deltas.submit([_PROBE])
            await asyncio.wait_for(anext(deltas), PROBE_TIMEOUT_S)
    except TimeoutError:
        return f"no token came within {PROBE_TIMEOUT_S} s"
    except KvRelayError as error:
        return str(error)
    return None
