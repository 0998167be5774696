"""Brings the ranks together: those that rank 0 starts on its own host, or those that torchrun has started."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from kvrelay.config.settings import Settings
from kvrelay.engine.parallel.collectives import Rendezvous, TorchGroup
from kvrelay.engine.parallel.link import RankLink
from kvrelay.errors import ConfigError, EngineError
from kvrelay.model.load import pick_device, read_config
from kvrelay.model.sharding import ranks_per_kv_head
from kvrelay.system.torchrun import Launch, launch_of_this_process, meeting_address, route_collectives

log = logging.getLogger(__name__)

OnLost = Callable[[Exception], None] | None

_CONNECT_SECONDS = 30
_REFUSAL_SECONDS = 2
_TOKEN_BYTES = 16


class RankConfig(msgspec.Struct, frozen=True):
    """The first message to a rank that rank 0 has started."""

    settings: str
    rank: int
    rendezvous: str


class RankPlacement(NamedTuple):
    """Of one rank among several."""

    group: TorchGroup
    device: torch.device


class RankLauncher:
    """On rank 0."""

    def __init__(self, settings: Settings, on_lost: OnLost) -> None:
        check_settings(settings)
        self.links: list[RankLink] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        if launch := launch_of_this_process():
            if launch.rank:
                raise ConfigError("under torchrun, use `kvrelay serve`; `LLM` starts its ranks by itself")
            self.placement, address = join_launch(settings, launch)
            self.links = _accept_ranks(self.placement.group, address, on_lost)
            return
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # all on one host, so no other need reach them
            os.environ.setdefault(name, "lo")
        with tempfile.TemporaryDirectory(prefix="kvrelay-ranks-") as folder:
            rendezvous = (Path(folder) / "rendezvous").as_uri()
            for rank in range(1, settings.tensor_parallel_size):
                self._start(RankConfig(settings.model_dump_json(), rank, rendezvous), on_lost)
            self.placement = place_rank(settings, rendezvous, 0, 0)
            self.placement.group.all_gather_object(True, bool)

    def refusal(self) -> ConfigError | None:
        """Why a rank could not start. A collective sees only that it has gone, but it said why just before."""
        for link in self.links:
            link.wait_for_end(_REFUSAL_SECONDS / len(self.links))
        return next((link.ending for link in self.links if isinstance(link.ending, ConfigError)), None)

    def shutdown(self, patience: float = 10) -> None:
        """Gives the others `patience` seconds to leave their pool in good order."""
        deadline = time.monotonic() + patience
        for link in self.links:
            link.announce_exit()
        for link in self.links:
            link.wait_for_end(max(0, deadline - time.monotonic()))
            link.close()
        for process in self._processes:
            process.kill()
            process.wait()
        self.placement.group.close()

    def _start(self, config: RankConfig, on_lost: OnLost) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", "kvrelay.engine.runtime.rank_process", str(theirs.fileno())]
            self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL))
        self.links.append(RankLink(ours, f"rank {config.rank}", on_lost))
        self.links[-1].send(msgspec.msgpack.encode(config))


def join_launch(settings: Settings, launch: Launch) -> tuple[RankPlacement, str]:
    """Under torchrun. Gives this rank's placement, and the address of rank 0."""
    rendezvous = Rendezvous("env://", launch.rank, launch.size)
    address = meeting_address(rendezvous.exchange)
    route_collectives(address)
    return place_rank(settings, rendezvous, launch.rank, launch.local_rank), address


def place_rank(settings: Settings, rendezvous: str | Rendezvous, rank: int, local_rank: int) -> RankPlacement:
    """Each rank has the GPU of its number on its host, unless `device` names one for all to share."""
    size, is_shared, has_gpus = settings.tensor_parallel_size, ":" in settings.device, _has_a_gpu_each(settings)
    device = pick_device(f"cuda:{local_rank}" if has_gpus else settings.device)
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    if is_shared and rank == 0:
        log.warning(
            "all %d ranks share %s and talk through host memory, which is good only for trying out", size, device
        )
    return RankPlacement(TorchGroup(rendezvous, rank, size, nccl=has_gpus), device)


def call_rank_zero(group: TorchGroup, address: str, on_lost: OnLost) -> RankLink:
    """Under torchrun. The counterpart of `_accept_ranks`."""
    port, token = group.all_gather_object((0, b""), tuple[int, bytes])[0]
    try:
        end = socket.create_connection((address, port), _CONNECT_SECONDS)
        end.sendall(token + bytes([group.rank]))
    except OSError as error:
        raise EngineError(f"rank {group.rank} cannot reach rank 0 at MASTER_ADDR: {error}") from None
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return RankLink(end, "rank 0", on_lost)


def _accept_ranks(group: TorchGroup, address: str, on_lost: OnLost) -> list[RankLink]:
    """The port is open only until all have called, and only a member of the group knows the token."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    ends: dict[int, socket.socket] = {}
    family, *_, local = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    try:
        with socket.create_server(local, family=family) as listener:
            listener.settimeout(_CONNECT_SECONDS)
            group.all_gather_object((listener.getsockname()[1], token), tuple[int, bytes])
            while len(ends) < group.size - 1:
                end, _ = listener.accept()
                end.settimeout(_CONNECT_SECONDS)
                greeting = end.makefile("rb", buffering=0).read(_TOKEN_BYTES + 1) or b""
                if secrets.compare_digest(greeting[:-1], token):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    ends[greeting[-1]] = end
    except OSError as error:
        raise EngineError(f"rank 0 must run at MASTER_ADDR, where the others call it: {error}") from None
    return [RankLink(end, f"rank {rank}", on_lost) for rank, end in sorted(ends.items())]


def check_settings(settings: Settings) -> None:
    """Before any rank is started, or waited for."""
    size, config = settings.tensor_parallel_size, settings.kv_connector_config
    if (launch := launch_of_this_process()) and launch.size != size:
        raise ConfigError(f"{launch.size} ranks were started, but tensor_parallel_size is {size}")
    if not settings.enable_attention_dp:
        ranks_per_kv_head(read_config(Path(settings.model)).get_text_config(), size)  # for its refusal
    elif config and config.store and not config.store.async_load:
        raise ConfigError("enable_attention_dp needs async_load: all owners would wait for one that waits for its load")
    if _has_a_gpu_each(settings) and not launch and torch.cuda.device_count() < size:
        raise ConfigError(f"tensor_parallel_size is {size}, but torch sees {torch.cuda.device_count()} CUDA devices")


def _has_a_gpu_each(settings: Settings) -> bool:
    return settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
