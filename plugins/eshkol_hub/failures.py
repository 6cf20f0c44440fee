"""The client's exceptions, as messages that say what to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError

from huggingface_hub import constants, errors

from eshkol_lang.errors import EshkolError

LOG_IN = "run hf auth login, or set HF_TOKEN"

# The client has changed its HTTP library between releases, and passes on that library's errors.
_TRANSPORT = next(each for each in errors.HfHubHTTPError.__mro__ if each.__name__ == "HTTPError")
# Its library for large files raises RuntimeError, and only newer releases have these two classes.
_NEWER = [getattr(errors, name, OSError) for name in ("OIDCError", "XetDownloadError")]
_FAILURES = _TRANSPORT, OSError, ValueError, RuntimeError, errors.EntryNotFoundError, *_NEWER


class Unreachable(EshkolError):
    """The hub gave no answer, so the cache may stand in for it."""


@contextmanager
def explained(repository: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:  # type: ignore[misc]
        raise _explanation(error, repository, revision) from None


def _explanation(error: BaseException, repository: str, revision: str | None) -> EshkolError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            message = f"{repository} is gated, and you have no access to it"
            hint = f"ask for access at {constants.ENDPOINT}/{repository}; then {LOG_IN}"
        case errors.RepositoryNotFoundError():
            message = f"the hub has no model {repository} that you may see"
            hint = f"check the name; if it is private, {LOG_IN}"
        case errors.RevisionNotFoundError():
            message = f"{repository} has no revision {revision}"
            hint = "name a branch, tag or commit"
        case errors.HfHubHTTPError():
            return _refusal(error, repository)
        case errors.OfflineModeIsEnabled() | errors.LocalEntryNotFoundError():
            message = f"the hub is not asked for {repository}, because HF_HUB_OFFLINE is set"
            return Unreachable("hub", message, hint="unset it")
        case _ if isinstance(error, _TRANSPORT | errors.FileMetadataError):
            message = f"cannot reach {constants.ENDPOINT} for {repository}: {error}"
            return Unreachable("hub", message, hint="check the connection, and HF_ENDPOINT")
        case JSONDecodeError():
            message = f"what answers at {constants.ENDPOINT} for {repository} is not the hub"
            return Unreachable("hub", message, hint="check any proxy, and HF_ENDPOINT")
        case _:
            message = f"cannot transfer {repository}: {error}"
            hint = "check the disk, and try again" if isinstance(error, OSError) else "try again"
    return EshkolError("hub", message, hint=hint)


def _refusal(error: errors.HfHubHTTPError, repository: str) -> EshkolError:
    status = error.response.status_code
    reason = error.server_message or error.response.reason_phrase
    message = f"the hub answered {status} for {repository}: {reason}"
    if status == 429 or status >= 500:
        return Unreachable("hub", message, hint="try again later")
    hints = {
        401: f"your token is missing or not valid: {LOG_IN}",
        403: "check the name, and that your token may do this there",
        412: "someone pushed in the meantime: look at that, and push again",
    }
    return EshkolError("hub", message, hint=hints.get(status))
