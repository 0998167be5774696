"""What Mooncake's calls answer."""

from kvrelay.pool.stores.base import StoreError

NO_SPACE, BAD_PARAMETER, NOT_READY, NOT_FOUND, EXISTS, LEASE_EXPIRED = -200, -600, -703, -704, -705, -707
MASTER_ERRORS = {-900: "the master cannot be reached", -901: "the master does not answer"}


def checked(codes: list[int]) -> list[int]:
    for code, meaning in MASTER_ERRORS.items():
        if code in codes:
            raise StoreError(meaning)
    return codes
