"""The fields that say where a prompt's KV comes from, and how long it is kept."""

from typing import Annotated, Literal

from pydantic import Field

from kvrelay.errors import RequestError
from kvrelay.server.fields import Fields

MAX_TICKET_CHARS = 1024 * 1024


class ConversationParams(Fields):
    conversation_id: str | None = None


class DisaggregatedParams(Fields):
    request_type: Literal["context_only", "generation_only", "context_and_generation"] = "context_and_generation"
    encoded_opaque_state: Annotated[str, Field(max_length=MAX_TICKET_CHARS)] = ""

    def ticket(self) -> str:
        if not self.encoded_opaque_state:
            message = "disaggregated_params lacks the encoded_opaque_state that the context server gave"
            raise RequestError("disaggregated_params", message)
        return self.encoded_opaque_state


class ReleaseBody(Fields):
    disaggregated_params: DisaggregatedParams
