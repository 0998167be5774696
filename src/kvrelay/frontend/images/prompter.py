"""The front's way in to images. A model that takes only text never imports what they need."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from kvrelay.checkpoint.checks import image_family
from kvrelay.checkpoint.json_files import read_json
from kvrelay.core.request import Image

log = logging.getLogger(__name__)


class ImagePrompter(Protocol):
    """Blocks, and is safe to use from several threads."""

    needs_parts: bool
    """Whether the template takes even a message with no image only as a list of parts."""

    def frame(self, text: str) -> str:
        """A template's text, with what the processor writes around each image token."""

    def expand(
        self, token_ids: list[int], sources: Sequence[object], context: float = math.inf
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Replaces each image token that the chat template wrote with the tokens of the next of `sources`.

        Refuses before it decodes any, if their headers show that the prompt would be longer than `context`.
        """


def load_image_prompter(folder: Path, allowed_hosts: Sequence[str]) -> ImagePrompter | None:
    if not (family := image_family(folder)):
        if allowed_hosts:
            log.warning("allowed_media_hosts has no effect, since this model reads only text")
        return None
    from kvrelay.frontend.images.families import PROMPTERS

    config = read_json(folder / "config.json")
    return PROMPTERS[family](folder, config.get("image_token_id", config.get("image_token_index")), allowed_hosts)
