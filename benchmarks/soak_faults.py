"""The processes of the soak's pool, each of which can be made to fail and then be brought back."""

import shutil
import time
from collections import Counter

import psutil

from benchmarks.servers import start_server
from tests.support.engines import BLOCK
from tests.support.mooncake import Owner, freeze
from tests.support.servers import engine_process

_OUTAGE_SECONDS = (0.3, 1, 2, 4, 13)
"""The longest is enough for the master to give up on a member."""
_CALM_SECONDS = (2, 8)
_CHANCE = {"master": 0.25, "owner": 0.3, "server": 0.08, "folder": 0.03, "router": 0.08}
"""That a member is among the victims of an episode."""


class Chaos:
    def __init__(self, members, rng):
        """`members` begins with the master, since the others cannot come back before it."""
        self._members, self._rng = members, rng
        self.counts = Counter()

    def episode(self):
        rng = self._rng
        faults = [(member, rng.choice(member.faults)) for member in self._victims()]
        for member, fault in faults:
            member.fail(fault)
            self.counts[f"{member.kind}: {fault}"] += 1
        time.sleep(rng.choice(_OUTAGE_SECONDS))
        for member, fault in faults:
            member.recover(fault)
        time.sleep(rng.uniform(*_CALM_SECONDS))
        return ", ".join(f"{fault} {getattr(member, 'name', member.kind)}" for member, fault in faults)

    def _victims(self):
        while not (victims := [member for member in self._members if self._rng.random() < _CHANCE[member.kind]]):
            pass
        return victims


class MasterMember:
    kind, faults = "master", ("kill", "freeze", "stop")

    def __init__(self, master):
        self._master = master

    def fail(self, fault):
        getattr(self._master, fault)()

    def recover(self, fault):
        self._master.thaw() if fault == "freeze" else self._master.start()


class OwnerMember:
    kind, faults = "owner", ("kill", "freeze", "stop")

    def __init__(self, pool):
        self._pool = pool
        self._owner = Owner(pool).wait_ready()

    def fail(self, fault):
        getattr(self._owner, fault)()

    def recover(self, fault):
        if fault == "freeze":
            self._owner.thaw()
        else:
            self._owner.kill()
            self._owner = Owner(self._pool).wait_ready()

    def close(self):
        self._owner.kill()


class FolderMember:
    kind, faults = "folder", ("delete",)

    def __init__(self, path):
        self._path = path

    def fail(self, fault):
        shutil.rmtree(self._path, ignore_errors=True)

    def recover(self, fault):
        """The servers make it again."""


class RouterMember:
    """A server that has restarted has a new port, which the router learns when it is next restarted itself."""

    kind = name = "router"
    faults = ("kill",)

    def __init__(self, cluster, servers):
        self._cluster, self._servers, self.logs = cluster, servers, []
        self.recover(None)

    def fail(self, fault):
        router, self.live = self.live, None
        router.process.popen.kill()

    def recover(self, fault):
        self.live = self._cluster.start_router([each.live for each in self._servers]).wait_ready()
        self.logs.append(self.live.process.log_file)


class ServerMember:
    kind = "server"

    def __init__(self, cluster, model, name, faults, **store):
        self.name, self.faults, self.logs = name, faults, []
        self._cluster, self._model, self._store = cluster, model, store
        self.live = None
        """The server, while it must answer. A frozen one must, once it is thawed."""
        self._start()

    def wait_ready(self):
        self.live = self._server.wait_ready()

    def processes(self):
        return [psutil.Process(self._server.process.popen.pid), engine_process(self._server)]

    def fail(self, fault):
        if fault == "freeze":
            freeze(engine_process(self._server))
            return
        self.live = None
        for process in self.processes():
            process.kill()

    def recover(self, fault):
        if fault == "freeze":
            engine_process(self._server).resume()
        else:
            self._start()
            self.wait_ready()

    def _start(self):
        # The cache is small, so that most prefixes have to come from the pool. Staging is small, so that its first
        # use does not look like a leak.
        section = "folder_store" if "path" in self._store else "mooncake_store"
        self._server = start_server(
            self._cluster,
            self._model,
            self.name,
            kv_cache_config={"tokens_per_block": BLOCK, "max_tokens": 1536},
            kv_connector_config={section: {"staging_buffer_bytes": "4MiB", **self._store}},
        )
        self.logs.append(self._server.process.log_file)
