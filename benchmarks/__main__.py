"""`python -m benchmarks NAME [OPTIONS]` runs a benchmark, and with no name lists them all.

To add one, write a module here and name it in `MODULES`. Its docstring begins with its line in the list. It has
`main(options, stack)`, where `stack` is an `ExitStack` for what it starts, and may have `add_options(parser)`.
"""

import argparse
import ast
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from typer.main import get_group

from kvrelay.cli import bench
from kvrelay.cli.main import main as kvrelay
from kvrelay.system.signals import interrupt_on_signals

MODULES = (
    "soak",
    "frozen_master",
    "slow_link",
    "hit_speed",
    "hit_profile",
    "start_cost",
    "large_folder",
    "disk_hit",
    "refusal_cost",
    "scheduler_cost",
    "token_cost",
    "fp8_perplexity",
    "quantizers",
    "router_trace",
    "router_cost",
    "router_simulation",
    "engine_layouts",
    "vllm_connectors",
)
COMMANDS = get_group(bench.app).commands


def listing():
    lines = ["Usage: python -m benchmarks NAME [OPTIONS]", "", "Installed with kvrelay, as `kvrelay bench NAME`:"]
    lines += [f"  {name:20}{command.help}" for name, command in COMMANDS.items()]
    lines += ["", "For developers, in a checkout:"]
    lines += [f"  {name:20}{summary(name)}" for name in MODULES]
    return "\n".join(lines)


def summary(name):
    """Read from the source, since importing the module would take seconds."""
    source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)).splitlines()[0]


def run(name, arguments):
    module = import_module(f"benchmarks.{name}")
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {name}", description=module.__doc__)
    if hasattr(module, "add_options"):
        module.add_options(parser)
    options = parser.parse_args(arguments)
    interrupt_on_signals()  # or the servers would outlive us
    with ExitStack() as stack:
        module.main(options, stack)


def main():
    name, *arguments = sys.argv[1:] or ["--help"]
    name = name if name.startswith("-") else name.replace("-", "_")
    if name in MODULES:
        run(name, arguments)
    elif name in COMMANDS:
        sys.argv.insert(1, "bench")
        kvrelay()
    elif name in ("-h", "--help"):
        print(listing())
    else:
        sys.exit(f"{listing()}\n\nerror: there is no benchmark named {name!r}")


if __name__ == "__main__":
    main()
