"""The model and the adapters that this server answers for in every API, as `/v1/models` shows them."""

import time
from typing import Any

import msgspec

from kvrelay.core.messages import Ready
from kvrelay.frontend.adapters import AdapterSet
from kvrelay.web.errors import HttpError


class ServedModel:
    def __init__(self, name: str, info: Ready, adapters: AdapterSet) -> None:
        self.name, self._adapters = name, adapters
        self._common = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvrelay",
            "max_model_len": info.max_seq_len,
        }
        # The pool's address is the operator's business, not a client's.
        self._engine = {key: value for key, value in msgspec.structs.asdict(info).items() if key != "pool"}

    @property
    def names(self) -> list[str]:
        return [self.name, *self._adapters.current]

    def card(self, name: str) -> dict[str, Any]:
        if name != self.name:
            return {"id": name, **self._common, "parent": self.name}
        engine = self._engine | {"adapters": list(self._adapters.current)}
        return {"id": name, **self._common, "parent": None, "engine": engine}

    def require(self, name: str | None) -> str:
        """The name to answer under. A request that names no model gets the base model."""
        if name and name not in (names := self.names):
            message = f"the model {name[:200]!r} does not exist; this server has {', '.join(map(repr, names))}"
            raise HttpError(404, message, param="model", code="model_not_found")
        return name or self.name

    def adapter(self, name: str | None) -> str | None:
        return None if self.require(name) == self.name else name
