"""`kvrelay check`."""

import json
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from kvrelay.cli import options
from kvrelay.errors import ConfigError
from kvrelay.system.sizes import format_size


def check(
    model: Annotated[str, Argument(help="A name on the Hugging Face hub, or a folder.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit of MODEL on the hub.")] = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say from its config alone whether a model can be served. Exits with 1 and the reason if not."""
    try:
        facts = _describe(model, revision, dtype, kv_cache_dtype)
    except ConfigError as error:
        if not as_json:
            raise
        echo(json.dumps({"model": model, "can_be_served": False, "reason": str(error)}))
        raise Exit(1) from None
    echo(json.dumps({"model": model, "can_be_served": True, **facts}) if as_json else _in_words(model, facts))


def _describe(model: str, revision: str | None, dtype: str | None, kv_cache_dtype: str | None) -> dict[str, Any]:
    from kvrelay.bench.model_shape import ModelShape
    from kvrelay.checkpoint.checks import check_checkpoint, image_family
    from kvrelay.checkpoint.files import resolve_config
    from kvrelay.checkpoint.json_files import read_json
    from kvrelay.checkpoint.quantization import read_scheme
    from kvrelay.checkpoint.weights import check_dtype
    from kvrelay.config.load import load_settings

    settings = load_settings(model, None, dtype=dtype, kv_cache_dtype=kv_cache_dtype, revision=revision)
    folder = resolve_config(model, settings.revision)
    check_checkpoint(folder)
    config = read_json(folder / "config.json")
    shape = ModelShape.read(str(folder), settings.dtype, settings.kv_cache_config.dtype)
    scheme = read_scheme(folder, config)
    return {
        "model_type": config["model_type"],
        "dtype": check_dtype(shape.dtype),
        "quantization": str(scheme) if scheme else None,
        "kv_cache_dtype": "fp8" if shape.keeps_fp8 else shape.dtype,
        "takes_images": image_family(folder) is not None,
        "kv_bytes_per_token": shape.kv_bytes_per_token,
        **({"snapshot_bytes": shape.state_bytes} if shape.state_bytes else {}),
    }


def _in_words(model: str, facts: dict[str, Any]) -> str:
    rows = {
        "architecture": facts["model_type"],
        "dtype": facts["dtype"],
        "quantization": facts["quantization"] or "none",
        "input": "text and images" if facts["takes_images"] else "text",
        "KV dtype": facts["kv_cache_dtype"],
        "KV a token": format_size(facts["kv_bytes_per_token"]),
        **({"a snapshot": format_size(facts["snapshot_bytes"])} if "snapshot_bytes" in facts else {}),
    }
    return "\n".join([f"{model} can be served", *(f"  {name:<14}{value}" for name, value in rows.items())])
