"""The model that this server answers for, as `/v1/models` shows it."""

import time
from typing import Any

import msgspec

from kvrelay.llm.messages import Ready
from kvrelay.server.errors import HttpError


class ServedModel:
    def __init__(self, name: str, info: Ready) -> None:
        self.name = name
        self.card: dict[str, Any] = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvrelay",
            "max_model_len": info.max_seq_len,
            # The pool's address is the operator's business, not a client's.
            "engine": {key: value for key, value in msgspec.structs.asdict(info).items() if key != "pool"},
        }

    def require(self, name: str | None) -> None:
        """A request that names no model gets this one."""
        if name and name != self.name:
            message = f"the model {name[:200]!r} does not exist; this server has {self.name!r}"
            raise HttpError(404, message, param="model", code="model_not_found")
