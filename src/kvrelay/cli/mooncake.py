"""`kvrelay mooncake-master` and `kvrelay mooncake-pool-report`."""

import atexit
import os
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option, echo

from kvrelay.cli.options import size_of
from kvrelay.system.signals import handle_stop_signals


def mooncake_master(
    pool_file: Annotated[Path, Option(dir_okay=False, help="Where to publish the manifest that servers join by.")],
    host: Annotated[str, Option(help="The address to listen on. Mooncake has no authentication.")] = "127.0.0.1",
    rpc_port: Annotated[int, Option(min=1, max=65535)] = 50051,
    metrics_host: Annotated[
        str, Option(help="The address of the HTTP port. Whoever reaches it can remove pages.")
    ] = "127.0.0.1",
    metrics_port: Annotated[int, Option(min=1, max=65535)] = 9004,
    protocol: Annotated[str, Option(help="How servers move pages between hosts: tcp or rdma.")] = "tcp",
    namespace: Annotated[str | None, Option(help="The servers' default. Only equal namespaces share pages.")] = None,
    eviction_ratio: Annotated[float, Option(min=0.001, max=1, help="The share evicted when the pool is full.")] = 0.05,
    run_dir: Annotated[Path | None, Option(file_okay=False, help="Where to keep a record for the report.")] = None,
    segment_size: Annotated[str, Option(metavar="SIZE", help="Memory to lend, which outlives the servers.")] = "0",
) -> None:
    """Run the master of a Mooncake pool."""
    signals: set[int] = set()  # to set an `Event`, the handler would need a lock that its own thread may hold
    handle_stop_signals(lambda number, _: signals.add(number))
    from kvrelay.pool.stores.mooncake.master import MasterOptions, run_master
    from kvrelay.system.files import expand_user

    if protocol.lower() not in ("tcp", "rdma"):
        raise BadParameter("it must be tcp or rdma", param_hint="--protocol")
    lent = size_of(segment_size, "--segment-size")
    options = MasterOptions(
        pool_file=expand_user(pool_file),
        host=host,
        rpc_port=rpc_port,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        protocol="rdma" if protocol.lower() == "rdma" else "tcp",
        namespace=namespace,
        eviction_ratio=eviction_ratio,
        run_dir=run_dir and expand_user(run_dir),
        segment_size=lent,
    )
    status = 1
    try:
        run_master(options, lambda: signals)
        status = 0
    finally:
        if lent:  # or Mooncake's exit handler spends ten seconds unmounting from a master that is gone
            atexit.register(os._exit, status)


def mooncake_pool_report(
    run_dir: Annotated[Path, Option(file_okay=False, help="The run_dir of the pool's servers and master.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    chart: Annotated[Path | None, Option(metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")] = None,
) -> None:
    """Show the capacity that a Mooncake pool had, and where its pages landed."""
    from kvrelay.bench.pool_report import build_report, print_report, save_chart
    from kvrelay.system.files import expand_user

    report = build_report(expand_user(run_dir))
    if as_json:
        echo(report.model_dump_json(indent=2))
    else:
        print_report(report)
    if chart:
        save_chart(report, expand_user(chart))
