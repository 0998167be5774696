"""`kvrelay bench throughput --decode-batches`: the decode step alone, for several batch sizes and sampling mixes."""

import logging
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import msgspec
from rich import box
from rich.table import Table

from kvrelay.bench.load.driver import Call, Driver
from kvrelay.bench.load.measure import require_context
from kvrelay.bench.load.waves import Wave, lead_tokens, wave_prompts, with_floors
from kvrelay.bench.output import Lines, count, figure_at, ms, plot, progress, ratio
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.target import Conditions, ServerPlan, Target, TargetOptions
from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)

_SPARE_TOKENS_A_STREAM = 64
_WARM_UP_REPLY_TOKENS = 4
_COLUMNS: Lines = {
    "batch": ("batch", count),
    "step": ("decode.step_s", ms),
    "mean": ("decode.mean_step_s", ms),
    "/ greedy": ("step_over_greedy", ratio),
    "floor": ("decode.memory_floor_s", ms),
    "/ floor": ("decode.step_over_memory_floor", ratio),
    "experts": ("decode.experts_touched", "{:.1f}".format),
    "context": ("decode.context_tokens", count),
    "steps": ("num_steps", count),
    "hits": ("hit_rate", "{:.0%}".format),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoding:
    batches: list[int]
    mixes: list[str]
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodeReport(Conditions):
    workload: Decoding
    vocab_size: int
    seed: int
    waves: list[Wave]

    @property
    def caption(self) -> str:
        load = self.workload
        return f"{self.in_words}\ninput tokens {load.input_tokens}, output tokens {load.output_tokens}"

    def tables(self) -> list[Table]:
        """A row for each wave, since there are more waves than figures."""
        shown = {label: each for label, each in _COLUMNS.items() if self._figures(each[0]) != [None] * len(self.waves)}
        result = Table("mix", box=box.SIMPLE_HEAD, padding=0)
        for label in shown:
            result.add_column(label, justify="right", overflow="fold")
        columns = [
            ["-" if each is None else show(each) for each in self._figures(path)] for path, show in shown.values()
        ]
        for wave, *cells in zip(self.waves, *columns, strict=True):
            result.add_row(wave.mix, *cells)
        return [result]

    def save_plot(self, path: Path) -> None:
        with plot(path, width_inches=8) as figure:
            axes = figure.subplots()
            for mix in self.workload.mixes:
                steps = [wave.decode for wave in self.waves if wave.mix == mix and wave.decode]
                axes.plot([step.batch for step in steps], [1000 * step.step_s for step in steps], "o-", label=mix)
            axes.set(xlabel="batch", ylabel="decode step (ms)", ylim=0)
            axes.legend()
            figure.suptitle(self.caption, fontsize="medium", parse_math=False)

    def _figures(self, path: str) -> list[float | None]:
        return [figure_at(wave, path) for wave in self.waves]


def run_decode(options: TargetOptions, load: Decoding) -> DecodeReport:
    longest = load.input_tokens + load.output_tokens
    # Earlier waves' replies must not push the prompts out.
    room = (
        load.input_tokens
        + lead_tokens(max(load.batches))
        + len(load.mixes) * (load.output_tokens + _SPARE_TOKENS_A_STREAM)
    )
    target = Target(options, cache_tokens=max(load.batches) * room, pool_tokens=None, streams=max(load.batches))
    with progress(2 + len(load.batches) * len(load.mixes)) as steps:
        steps.begin("waiting for the server")
        with target.servers([ServerPlan("server", pooled=False)]) as [server]:
            require_context([server], longest)
            driver = Driver([server], target.prompts(server), max(load.batches))
            prompts = wave_prompts(driver.prompts, max(load.batches), load.input_tokens)
            steps.begin("computing the prompts")
            driver.run_at_once([Call((prompt,), 1) for prompt in prompts], 1)
            server.wait_for_saves()
            waves = []
            for batch, mix in product(load.batches, load.mixes):
                steps.begin(f"batch {batch}, {mix}")
                if batch == load.batches[0]:  # a mix's first request may compile a kernel
                    Wave.run(driver, prompts[:batch], mix, min(_WARM_UP_REPLY_TOKENS, load.output_tokens))
                waves.append(wave := Wave.run(driver, prompts[:batch], mix, load.output_tokens))
                if step := wave.decode:
                    times = f"{ms(step.step_s)}, mean {ms(step.mean_step_s)}, over {wave.num_steps} steps"
                    log.info("batch %d, %s: %s with context %d", batch, mix, times, step.context_tokens)
    conditions = asdict(Conditions.of(target, server.card, pooled=bool(options.urls)))
    vocab_size, waves = driver.prompts.vocab_size, _against_greedy(waves)
    return DecodeReport(**conditions, workload=load, vocab_size=vocab_size, seed=options.seed, waves=waves)


def read_report(file: Path) -> DecodeReport:
    try:
        return msgspec.json.decode(file.read_bytes(), type=DecodeReport)
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"{file} is not the JSON of a run with --decode-batches: {error}") from None


def add_floors(options: TargetOptions, report: DecodeReport) -> DecodeReport:
    """It needs no server, since a mixture of experts may not fit on the device beside one."""
    load, target = report.workload, Target(options, cache_tokens=0, pool_tokens=None)
    prompts = wave_prompts(Prompts(report.vocab_size, report.seed), max(load.batches), load.input_tokens)
    return replace(report, waves=with_floors(report.waves, prompts, target, report))


def _against_greedy(waves: list[Wave]) -> list[Wave]:
    greedy_s = {wave.batch: wave.decode.step_s for wave in waves if wave.mix == "greedy" and wave.decode}
    return [
        replace(wave, step_over_greedy=wave.decode.step_s / greedy_s[wave.batch])
        if wave.decode and greedy_s.get(wave.batch)
        else wave
        for wave in waves
    ]
