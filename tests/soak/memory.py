"""Whether the servers that are never restarted keep growing."""

from statistics import median

from kvrelay.system.sizes import MIB

MAX_GROWTH_MIB = 24


class MemoryWatch:
    def __init__(self, servers):
        self._samples = {server: [] for server in servers}

    def sample(self):
        """Resident memory less what is shared, as segments come and go with their owners."""
        for server, samples in self._samples.items():
            usage = [process.memory_info() for process in server.processes()]
            samples.append(sum(each.rss - each.shared for each in usage) / MIB)
        return ", ".join(f"{server.name} {samples[-1]:.0f} MiB" for server, samples in self._samples.items())

    def quarters(self):
        """The median of each quarter of the run, by server."""
        return {server.name: _quarters(samples) for server, samples in self._samples.items()}

    def problems(self):
        """The first quarter is left out: it is when threads start and buffers are first touched."""
        growth = {name: quarters[3] - quarters[1] for name, quarters in self.quarters().items()}
        return [f"{name} grew by {mib:.0f} MiB" for name, mib in growth.items() if mib > MAX_GROWTH_MIB]


def _quarters(samples):
    size = len(samples)
    return [median(samples[size * index // 4 : -(-size * (index + 1) // 4)]) for index in range(4)]
