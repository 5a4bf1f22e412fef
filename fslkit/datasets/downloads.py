"""Downloads that announce themselves, wait for a busy server, and say why they failed."""

import hashlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from fslkit.datasets.sources import DataUnavailable, NoNetwork

T = TypeVar("T")

CHUNK_BYTES = 2**16
MAX_REDRAWS = 20
TIMEOUT_SECONDS = 30
N_RETRIES = 4
MAX_WAIT_SECONDS = 600
BUSY = (429, 500, 502, 503, 504)  # the HTTP statuses after which a later request may succeed

# Errors go by their class names, because the Hugging Face client raises those of whichever HTTP library it uses.
_CUT = {"ProtocolError", "RemoteProtocolError", "ReadError", "ReadTimeout", "ReadTimeoutError"}
_UNREACHABLE = {"NewConnectionError", "ConnectError", "ConnectTimeout", "ProxyError", "OfflineModeIsEnabled"}


class ProgressBar(tqdm):
    """A plain-text bar of bytes on stdout. It is seldom redrawn, because a log keeps every redraw.

    The Hugging Face client builds one too. Its styling is ignored, and so is the second bar that it asks for.
    """

    def __init__(self, total: int | None = None, initial: int = 0, position: int = 0, **_: Any):
        super().__init__(
            total=total,
            initial=initial,
            disable=position > 0,
            position=0,
            file=sys.stdout,
            ascii=" #",
            ncols=80,
            unit="B",
            unit_scale=True,
            miniters=total / MAX_REDRAWS if total else 10**7,
            maxinterval=math.inf,
        )


def announce(what: str, url: str, n_bytes: int | None) -> None:
    """Say what is about to be downloaded."""
    size = f"{n_bytes / 1e6:,.1f} MB" if n_bytes else "size unknown"
    print(f"Downloading {what} ({size}) from {url}", flush=True)


def fetch(what: str, url: str, target: Path, checksum: str, algorithm: str = "sha256") -> None:
    """Download `url` into `target`. Raises DataUnavailable unless the content has this checksum."""
    import requests

    def attempt() -> None:
        with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
            response.raise_for_status()
            n_bytes = int(response.headers.get("Content-Length", 0)) or None
            announce(what, url, n_bytes)
            with ProgressBar(n_bytes) as bar:
                for chunk in response.iter_content(CHUNK_BYTES):
                    bar.update(file.write(chunk))

    with_retries(attempt)
    with target.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if digest.hexdigest() != checksum:
        raise DataUnavailable("its checksum is wrong, so it is incomplete or is another file")


def with_retries(request: Callable[[], T]) -> T:
    """Make a request, and again while the server is busy. A failure raises DataUnavailable or NoNetwork."""
    n_retried = 0
    while True:
        try:
            return request()
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # the fault is the disk's
                raise
            response: Any = getattr(error, "response", None)
            if getattr(response, "status_code", None) not in BUSY or n_retried == N_RETRIES:
                raise explained(error) from error
        _wait(response.headers.get("Retry-After", ""), default=2**n_retried)
        n_retried += 1


def _wait(retry_after: str, default: float) -> None:
    """Sleep as this Retry-After header asks. It holds a number of seconds or a date."""
    import urllib3

    try:
        seconds = urllib3.Retry().parse_retry_after(retry_after)
    except urllib3.exceptions.InvalidHeader:
        seconds = default
    if seconds > MAX_WAIT_SECONDS:
        raise DataUnavailable(f"the server is busy, and asks for a wait of {seconds / 60:,.0f} minutes")
    print(f"The server is busy. Trying again in {seconds:.0f} s.", flush=True)
    time.sleep(seconds)


def explained(error: BaseException) -> DataUnavailable:
    """An HTTP library's error in plain words, as NoNetwork if the server was never reached."""
    kinds: set[str] = set()
    cause: BaseException | None = error
    while cause is not None:
        kinds |= {kind.__name__ for kind in type(cause).__mro__}
        cause = cause.__cause__ or cause.__context__
    if kinds & _CUT:
        return DataUnavailable("the connection was cut before the download was complete")
    if kinds & _UNREACHABLE and "SSLError" not in kinds:  # a bad certificate comes from a server that was reached
        return NoNetwork("the server cannot be reached, so there may be no network")
    return DataUnavailable(str(error.__cause__ or error).strip().partition("\n")[0].rstrip("."))
