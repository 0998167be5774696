"""The tokens that stand for an image in each family's prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from kvrelay.checkpoint.image_processor import FixedSize, Patching, Tiling
from kvrelay.core.request import Image
from kvrelay.errors import RequestError
from kvrelay.frontend.images.expansion import Prompter, Size

_BORDER, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
_START, _END = "<start_of_image>", "<end_of_image>"
_MAX_ASPECT_RATIO = 200


class Idefics3Prompter(Prompter):
    placeholder = "<image>"
    needs_parts = True

    def __init__(self, folder: Path, image_token: int | None, hosts: Sequence[str]) -> None:
        self._tiling, self._tokens_of_grid = Tiling.read(folder), cache(self._spell_out)
        super().__init__(folder, self._tiling, image_token, hosts)

    def _tokens_of(self, size: Size) -> list[int]:
        return self._tokens_of_grid(self._tiling.grid(size))

    def _fewest_tokens(self) -> int:
        return len(self._tokens_of_grid((0, 0)))

    def _spell_out(self, grid: tuple[int, int]) -> list[int]:
        """A special token begins and ends the text, so it is tokenised alone as it would be in the prompt."""
        columns, rows = grid
        tile = self.placeholder * self._tiling.tokens_per_tile
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        overview = f"{_BORDER}{_OVERVIEW}{tile}{_BORDER}"
        text = "\n".join([*lines, "", overview]) if lines else overview
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class Gemma3Prompter(Prompter):
    placeholder = "<image_soft_token>"

    def __init__(self, folder: Path, image_token: int | None, hosts: Sequence[str]) -> None:
        self._processor = FixedSize.read(folder)
        super().__init__(folder, self._processor, image_token, hosts)

    def frame(self, text: str) -> str:
        """In the text, since its line breaks form one token with those beside them."""
        return text.replace(_START, f"\n\n{_START}{self.placeholder}{_END}\n\n")

    def _tokens_of(self, size: Size) -> list[int]:
        return [self._image_token] * self._processor.image_seq_length

    def _fewest_tokens(self) -> int:
        return self._processor.image_seq_length

    def _described(self, image: Image, size: Size) -> Image:
        return replace(image, attends_both_ways=True)


class Qwen35Prompter(Prompter):
    placeholder = "<|image_pad|>"

    def __init__(self, folder: Path, image_token: int | None, hosts: Sequence[str]) -> None:
        self._processor = Patching.read(folder)
        super().__init__(folder, self._processor, image_token, hosts)

    def _tokens_of(self, size: Size) -> list[int]:
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise RequestError("messages", f"one side may be at most {_MAX_ASPECT_RATIO} times as long as the other")
        columns, rows = self._processor.grid(size)
        return [self._image_token] * (columns * rows)

    def _described(self, image: Image, size: Size) -> Image:
        return replace(image, columns=self._processor.grid(size)[0])


PROMPTERS: dict[str, Callable[[Path, int | None, Sequence[str]], Prompter]] = {
    "idefics3": Idefics3Prompter,
    "gemma3": Gemma3Prompter,
    "qwen3_5": Qwen35Prompter,
}
"""By `Wrapper.images`."""
