"""Errors that are the user's to fix. They are shown without a traceback."""

from collections.abc import Iterable


class LaunchError(Exception):
    """A mistake in a spec or on the command line."""

    exit_status = 2


class Refusal(LaunchError):
    """The spec is valid, but the chosen hardware or software cannot run it."""

    exit_status = 3


class Damaged(LaunchError, ValueError):
    """A stored record does not hold what the launcher wrote there."""


# The path to a value in a YAML document, as in ("steps", "train", "command").
type Key = tuple[str, ...]


class BadValue(LaunchError):
    """A mistake at one key of a document. The code that read the document catches it and adds the file and line."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(f"{'.'.join(key)}: {problem}" if key else problem)
        self.key = key
        self.problem = problem


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt `word`, or lists all the choices if none is near."""
    import difflib  # Only a mistake needs it, so a run starts without it.

    by_folded = {choice.casefold(): str(choice) for choice in choices}
    # 16 is spelt much as 6 is, and is no likelier to be what was meant.
    is_number = word.strip().lstrip("-").replace(".", "", 1).isdigit()
    if not is_number and (nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.5)):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else "There are none to choose from."
