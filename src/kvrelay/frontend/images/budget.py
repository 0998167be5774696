"""A bound on the images of all open requests together, since the engine keeps each until its request ends."""

import threading

from kvrelay.core.request import Failure, Output, Request
from kvrelay.errors import OverloadedError
from kvrelay.frontend.client import Deliver
from kvrelay.system.sizes import GIB, format_size

MAX_OPEN_IMAGE_BYTES = GIB


class ImageBudget:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._held: dict[int, int] = {}
        """Bytes, by request."""
        self._lock = threading.Lock()

    def hold(self, request: Request, deliver: Deliver) -> Deliver:
        """Counts the request's images until `release`, or until its last output goes to what this returns."""
        if not request.images:
            return deliver
        size = sum(len(image.data) for image in request.images)
        with self._lock:
            if size + sum(self._held.values()) > MAX_OPEN_IMAGE_BYTES:
                limit = format_size(MAX_OPEN_IMAGE_BYTES)
                raise OverloadedError(f"open requests may hold {limit} of images; try again later")
            self._held[request.id] = size

        def release_at_end(output: Output) -> None:
            if isinstance(output, Failure) or output.finish_reason:
                self.release(request.id)
            deliver(output)

        return release_at_end

    def release(self, request_id: int) -> None:
        with self._lock:
            self._held.pop(request_id, None)
