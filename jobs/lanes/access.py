"""Which secrets a lane cannot do without, on a machine that has none of the user's logins."""

import sys
from functools import cache

_TIMEOUT_SECONDS = 20


def hub_secrets(settings: object) -> dict[str, str]:
    """A model that is a string has been pinned, as `owner/name@commit`."""
    for key in ("model", "original"):
        if isinstance(source := getattr(settings, key, None), str) and "@" in source and _needs_token(source):
            return {"HF_TOKEN": f"{source.partition('@')[0]} is gated or private"}
    return {}


@cache
def _needs_token(source: str) -> bool:
    import huggingface_hub as hub  # The base install lacks it, and must still load the lanes.

    repo, _, commit = source.partition("@")
    try:
        url = hub.hf_hub_url(repo, "config.json", revision=commit)
        hub.get_hf_file_metadata(url, token=False, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The type of a network error depends on the hub client's version.
        if isinstance(error, hub.errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            return True
        print(f"note: the hub did not say whether {repo} needs a token ({type(error).__name__}).", file=sys.stderr)
    return False
