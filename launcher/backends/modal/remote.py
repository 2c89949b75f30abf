"""Calls to Modal, each with a deadline. Its client would otherwise retry some of them for ever."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import modal
from modal import exception

from ...base.errors import Refusal
from ...base.frozen import frozen

TIMEOUT_SECONDS = 60
# How long a container goes on trying while Modal keeps failing.
OUTAGE_SECONDS = 900

type Function = modal.Function[..., object, object]

_NETWORK = ("grpclib", "h2", "aiohttp", "asyncio")


class ModalError(Refusal):
    pass


def within[Result](what: str, call: Callable[[], Result], seconds: float | None = None) -> Result:
    """Runs `call` with a deadline, and raises any error as `ModalError`, except for `FileNotFoundError`."""
    outcome: Future[Result] = Future()
    seconds = seconds or TIMEOUT_SECONDS

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise ModalError(f"Modal did not answer in {seconds:.0f} seconds while {what}. Try again.")
    try:
        return outcome.result()
    except FileNotFoundError:
        raise
    except exception.AuthError as error:
        raise ModalError(f"Modal does not accept this machine's token ({error}). Run `modal setup`.") from None
    except Exception as error:
        raise ModalError(f"Modal failed while {what}: {error or type(error).__name__}") from None


def persistently[Result](what: str, call: Callable[[], Result], seconds: float | None = None) -> Result:
    """As `within`, but it tries again through an outage. Only for a call that does no harm if it is made twice."""
    give_up, pauses = time.monotonic() + OUTAGE_SECONDS, itertools.chain((0.2, 0.5, 1, 2), itertools.repeat(5))
    while True:
        try:
            return within(what, call, seconds)
        except ModalError as error:
            if time.monotonic() > give_up:
                raise
            print(error, flush=True)
            time.sleep(next(pauses))


@frozen
class Outcome:
    """What a call returned, or why it failed."""

    value: Any = None
    error: str | None = None


def outcome_of(call_id: str) -> Outcome | None:
    """None while the call is still queued or running."""
    ended = (
        exception.FunctionTimeoutError,
        exception.OutputExpiredError,
        exception.RemoteError,
        exception.InternalFailure,
        exception.ExecutionError,
        exception.NotFoundError,
    )

    def ask() -> Outcome | None:
        try:
            return Outcome(modal.FunctionCall.from_id(call_id).get(timeout=0))
        except ended as error:
            return Outcome(error=f"{type(error).__name__}: {error}")
        except TimeoutError:
            return None
        except Exception as error:
            if isinstance(error, exception.Error | OSError) or type(error).__module__.startswith(_NETWORK):
                raise
            # The function itself raised this, as when the image cannot import it.
            return Outcome(error=f"{type(error).__name__}: {error}")

    return within(f"asking about {call_id}", ask)


def cancel_call(call_id: str) -> None:
    """The container is not terminated, so that its child can save a checkpoint."""
    within(f"cancelling {call_id}", modal.FunctionCall.from_id(call_id).cancel)
