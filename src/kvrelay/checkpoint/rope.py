"""What a config says about positions. transformers drops some of it unread, so each key is read here or refused."""

import math
from typing import Any, NamedTuple

from kvrelay.checkpoint.families import FAMILIES
from kvrelay.errors import ConfigError

Section = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_KEYS_OF_TYPE = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor", "partial_rotary_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
_KEYS_OF_ALL_TYPES = ("rope_type", "rope_theta", _ORIGINAL)
_HARMLESS_KEYS = ("finetuned", "mrope_section", "mrope_interleaved")
"""Only dynamic YaRN reads the first. The others divide a position among axes, on which text has the same value."""
_HARMLESS_AT_ONE = ("factor", "attn_factor", "extrapolation_factor", "apply_yarn_scaling", "partial_rotary_factor")
_TOP_LEVEL_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
_QUERY_SCALING = ("llama_4_scaling_beta", _ORIGINAL)


class Context(NamedTuple):
    """In tokens."""

    default: int
    longest: int


def read_rope(decoder: dict[str, Any]) -> dict[str, Section]:
    """All that the keys of a config.json state, in transformers' terms, for each layer type that has its own."""
    model_type, parameters = decoder["model_type"], decoder.get("rope_parameters") or {}
    _check_top_level(decoder)
    beside = {key: decoder.get(key) for key in ("rope_theta", "partial_rotary_factor", _ORIGINAL)}
    if FAMILIES[model_type].has_rope_by_layer_type:
        _check_two_sections(parameters)
        sections = {
            _FULL: _join(parameters.get(_FULL), decoder.get("rope_scaling"), beside),
            _SLIDING: _join(parameters.get(_SLIDING), {"rope_theta": decoder.get("rope_local_base_freq")}),
        }
    else:
        sections = {_FULL: _join(parameters, decoder.get("rope_scaling"), beside)}
    for section in sections.values():
        _check_section(section, model_type)
    return {kind: _with_attention_factor(section) for kind, section in sections.items()}


def correct_rope(config: Any, decoder: dict[str, Any]) -> None:
    """Gives transformers' `config` what it lost of the file's keys.

    What it read rightly stays as it is, down to 10000 against 10000.0, since the fingerprint covers these values.
    """
    for kind, stated in read_rope(decoder).items():
        section = config.rope_parameters.get(kind, config.rope_parameters)
        rope_type = stated.get("rope_type", section["rope_type"])
        shaping = {"rope_type", "rope_theta", "partial_rotary_factor", *_KEYS_OF_TYPE[rope_type]}
        if rope_type in ("llama3", "yarn", "longrope"):
            shaping.add(_ORIGINAL)
            section.setdefault(_ORIGINAL, config.max_position_embeddings)
        for key in shaping & stated.keys():
            if stated[key] != section.get(key, 1 if key == "partial_rotary_factor" else None):
                section[key] = stated[key]
        if rope_type == "longrope":  # Phi3's config has a default for it, which transformers copies over the section's
            setattr(config, _ORIGINAL, section[_ORIGINAL])


def context_of(config: Any) -> Context:
    """Of transformers' `config`. Those who add a scaling often leave `max_position_embeddings` as it was."""
    positions: int = config.max_position_embeddings
    if chunks := getattr(config, "dual_chunk_attention_config", None):  # it is plain attention up to there
        positions = min(positions, chunks.get(_ORIGINAL) or chunks["chunk_size"])
        return Context(positions, positions)
    section = config.rope_parameters.get(_FULL, config.rope_parameters)
    factor = section.get("factor") or 1
    if section["rope_type"] == "yarn":
        positions = max(positions, int(section[_ORIGINAL] * factor))
    elif section["rope_type"] == "longrope":  # a longer context changes the factors of short requests too
        return Context(min(positions, section[_ORIGINAL]), positions)
    elif section["rope_type"] == "linear" and not FAMILIES[config.model_type].has_rope_by_layer_type:
        # Nothing says whether `positions` is the length before scaling or after, so more must be asked for.
        return Context(positions, max(positions, int(positions * factor)))
    return Context(positions, positions)


def _join(*sources: Section | None) -> Section:
    joined: Section = {}
    for key, value in (pair for source in sources for pair in (source or {}).items()):
        name = "rope_type" if key == "type" else key
        if value is None or (name, value) == ("rope_type", "default"):  # as saved before a scaling was added
            continue
        if joined.setdefault(name, value) != value:
            raise ConfigError(f"config.json gives RoPE's {name} as both {joined[name]!r} and {value!r}; remove one")
    return joined


def _check_top_level(decoder: dict[str, Any]) -> None:
    family = FAMILIES[decoder["model_type"]]
    known = (
        *_TOP_LEVEL_KEYS,
        *family.shaping_keys,
        *(["rope_local_base_freq"] if family.has_rope_by_layer_type else []),
    )
    for key, value in decoder.items():
        changes_nothing = not value or (value is not True and value in (1, "default", decoder.get("rope_theta")))
        if {"rope", "rotary"} & set(key.split("_")) and key not in known and not changes_nothing:
            raise ConfigError(f"RoPE key {key} ({value!r}) is not supported")


def _check_two_sections(parameters: Section) -> None:
    if stray := _join(parameters).keys() - {_FULL, _SLIDING}:
        raise ConfigError(f"RoPE key {min(stray)} must be under {_FULL} or {_SLIDING} in this model's rope_parameters")


def _check_section(section: Section, model_type: str) -> None:
    rope_type, family = section.get("rope_type", "default"), FAMILIES[model_type]
    if rope_type not in family.rope_types:
        raise ConfigError(
            f"RoPE type {rope_type} is not supported in {model_type}: "
            "if it rescales with the sequence's length, cached keys go stale"
        )
    if rope_type == "longrope" and (missing := {"short_factor", "long_factor"} - section.keys()):
        raise ConfigError(f"RoPE type longrope needs {min(missing)}")
    if section and "llama_4_scaling_beta" in family.rope_keys and (missing := {*_QUERY_SCALING} - section.keys()):
        raise ConfigError(f"the RoPE of {model_type} needs {min(missing)}")
    known = {*_KEYS_OF_ALL_TYPES, *_KEYS_OF_TYPE[rope_type], *_HARMLESS_KEYS, *family.rope_keys}
    if family.has_rope_by_layer_type and not section.get("truncate"):  # transformers looks for it outside them
        known.discard("truncate")
    if not (section.get("mscale") and section.get("mscale_all_dim")):  # transformers reads them only as a pair
        known -= {key for key, usual in (("mscale", 1), ("mscale_all_dim", 0)) if section.get(key) != usual}
    for key, value in section.items():
        if key not in known and not (key in _HARMLESS_AT_ONE and value == 1):
            raise ConfigError(f"RoPE key {key} ({value!r}) is not supported with RoPE type {rope_type} in {model_type}")


def _with_attention_factor(section: Section) -> Section:
    """YaRN's authors multiply their scale by `attn_factor`. transformers takes only the product."""
    if section.get("attn_factor", 1) == 1:
        return section

    def scale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, section["factor"]))

    product = section["attn_factor"] * scale(section.get("mscale", 1)) / scale(section.get("mscale_all_dim", 0))
    if not math.isclose(stated := section.get("attention_factor", product), product, rel_tol=1e-3):
        raise ConfigError(f"RoPE's attn_factor means an attention_factor of {product:g}, not {stated}; remove one")
    return section | {"attention_factor": stated}
