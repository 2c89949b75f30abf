"""Follows the manual as a reader does: saves the files that a page shows, and types its commands."""

import re
import subprocess

from workspaces import ROOT


def sections(page):
    """The text under each second-level heading. The text before the first is under ""."""
    opening, *rest = re.split(r"^## (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.M)
    return {"": opening} | dict(zip(rest[::2], rest[1::2], strict=True))


def follow(workspace, *texts):
    """Runs each `sh` block, and saves each block that starts with a `# FILE` comment. Returns all that was printed."""
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", "".join(texts), re.S):
        if language == "sh":
            result = subprocess.run(
                ["bash", "-euc", block],
                cwd=workspace.path,
                env=workspace.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=1800,
            )
            assert result.returncode == 0, block + result.stdout
            printed += result.stdout
        else:
            named = re.match(r"# ([\w.-]+)\n", block)
            assert named, f"a reader cannot tell where to save this:\n{block}"
            workspace.write(named[1], block)
    return printed
