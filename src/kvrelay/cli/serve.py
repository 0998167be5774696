"""`kvrelay serve`."""

from contextlib import suppress
from typing import Annotated

from typer import Argument, BadParameter, Option

from kvrelay.cli.options import Config, Device, Dtype, LoadFormat
from kvrelay.cli.signals import interrupt_on_signals


def serve(
    model: Annotated[str, Argument(help="A name on the Hugging Face hub, or a folder.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    config: Config = None,
    pool: Annotated[str | None, Option(help="dir://FOLDER, or Mooncake's file://MANIFEST or HOST:PORT.")] = None,
    role: Annotated[str | None, Option(help="both (the default), producer, consumer or capacity.")] = None,
    segment_size: Annotated[str | None, Option(metavar="SIZE", help="Memory to lend to a Mooncake pool.")] = None,
    dtype: Dtype = None,
    device: Device = None,
    load_format: LoadFormat = None,
    served_model_name: Annotated[str | None, Option(help="The name that clients ask for. By default, MODEL.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="KVRELAY_API_KEY", help="Required of clients on every route but /health.")
    ] = None,
    tensor_parallel_size: Annotated[
        int | None, Option(help="How many ranks to run, one on each GPU. They split every layer between them.")
    ] = None,
    enable_attention_dp: Annotated[
        bool, Option("--enable-attention-dp", help="Give each rank its own requests and its own cache.")
    ] = False,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=FOLDER", help="A LoRA adapter, which clients ask for as the model NAME. Repeatable."),
    ] = None,
    max_batch_size: Annotated[int | None, Option(help="The most requests in one step.")] = None,
    max_num_tokens: Annotated[int | None, Option(help="The most tokens in one step.")] = None,
    max_seq_len: Annotated[int | None, Option(help="The most tokens in a prompt and its reply.")] = None,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Neither compile nor use CUDA graphs.")] = False,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    if api_key is not None and not api_key.strip():  # most likely an unset shell variable
        raise BadParameter("it is empty, which would let everyone in", param_hint="--api-key")
    adapters = _parse_adapters(lora or [])
    with suppress(KeyboardInterrupt):  # a signal during start-up is a clean stop too
        interrupt_on_signals()
        from kvrelay.config.load import load_settings
        from kvrelay.server import run

        settings = load_settings(
            model,
            config,
            pool=pool,
            role=role,
            segment_size=segment_size,
            dtype=dtype,
            device=device,
            load_format=load_format,
            tensor_parallel_size=tensor_parallel_size,
            enable_attention_dp=enable_attention_dp or None,
            lora_adapters=adapters or None,
            max_batch_size=max_batch_size,
            max_num_tokens=max_num_tokens,
            max_seq_len=max_seq_len,
            enforce_eager=enforce_eager or None,
        )
        run.serve(settings, host, port, served_model_name or model, api_key and api_key.strip())


def _parse_adapters(flags: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, folder = (part.strip() for part in flag.partition("="))
        if not name or not folder:
            raise BadParameter(f"{flag!r} is not NAME=FOLDER", param_hint="--lora")
        if name in adapters:
            raise BadParameter(f"the name {name!r} is given twice", param_hint="--lora")
        adapters[name] = folder
    return adapters
