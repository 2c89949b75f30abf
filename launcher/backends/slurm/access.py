"""Whether a partition is open to this user, with their groups, account and QoS."""

import grp
import os
import pwd
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from ...base.frozen import frozen
from .commands import SlurmError, slurm
from .nodes import Partition


@frozen
class Barrier:
    reason: str
    # False if Slurm may let the job in all the same.
    is_certain: bool = True


class User:
    """Slurm's accounting is asked only about what a partition restricts, and a cluster need not have any."""

    def __init__(self, account: str | None, qos: str | None, reservation: str | None) -> None:
        self._given_account, self._given_qos, self._reservation = account, qos, reservation

    def barrier(self, partition: Partition) -> Barrier | None:
        rules, is_root = partition.rules, os.getuid() == 0
        found = []
        if rules.get("ReqResv") == "YES" and not self._reservation:
            found.append(Barrier("it needs a reservation"))
        if rules.get("RootOnly") == "YES":
            found.append(Barrier("it is only for root", not is_root))
        if (groups := rules.get("AllowGroups", "ALL")) != "ALL" and not _own_groups() & set(groups.split(",")):
            found.append(Barrier(f"it is only for the groups {groups}", not is_root))
        if _restricts(partition, "Accounts") and (reason := _closed(partition, "Accounts", self._accounts)):
            found.append(Barrier(f"{reason} (set the site's `account`)", bool(self._accounts)))
        # Slurm's own default QoS is called normal.
        if _restricts(partition, "Qos") and (reason := _closed(partition, "Qos", [self._qos or "normal"])):
            found.append(Barrier(f"{reason} (set the site's `qos`)", bool(self._qos)))
        return max(found, key=lambda barrier: barrier.is_certain, default=None)

    @cached_property
    def _accounts(self) -> list[str]:
        """The job's account and those above it, since a partition's lists cover sub-accounts. Empty if unknown."""
        defaults = () if self._given_account else _accounting("user", f"name={_own_name()}", "format=DefaultAccount")
        account = (self._given_account or next((row[0] for row in defaults), "")).lower()
        lineage = []
        while account and account not in lineage:
            lineage.append(account)
            # One account at a time, as a large cluster has many thousands of associations.
            rows = _accounting("associations", f"account={account}", "format=Account,ParentName")
            account = next((row[-1] for row in rows if row[0] == account and row[-1]), "")
        return lineage

    @cached_property
    def _qos(self) -> str | None:
        if self._given_qos or not self._accounts:
            return self._given_qos
        own = (f"user={_own_name()}", f"account={self._accounts[0]}")
        rows = _accounting("associations", *own, "format=DefaultQOS,QOS")
        defaults = {row[0] or row[-1] for row in rows}
        return only if len(defaults) == 1 and "," not in (only := defaults.pop()) else None


def _restricts(partition: Partition, what: str) -> bool:
    return partition.rules.get(f"Allow{what}", "ALL") != "ALL" or f"Deny{what}" in partition.rules


def _closed(partition: Partition, what: str, names: Collection[str]) -> str | None:
    """Slurm ignores the list of those denied where there is a list of those allowed."""
    allowed, denied = partition.rules.get(f"Allow{what}", "ALL"), partition.rules.get(f"Deny{what}", "")
    own, noun = {name.lower() for name in names}, "QoS" if what == "Qos" else "accounts"
    if allowed != "ALL":
        return None if own & set(allowed.lower().split(",")) else f"it is only for the {noun} {allowed}"
    return f"it is closed to the {noun} {denied}" if own & set(denied.lower().split(",")) else None


def _accounting(*query: str) -> list[list[str]]:
    with suppress(SlurmError):
        return [line.split("|") for line in slurm("sacctmgr", "--noheader", "--parsable2", "show", *query).splitlines()]
    return []


def _own_name() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def _own_groups() -> set[str]:
    names = set()
    for number in {os.getgid(), *os.getgroups()}:
        with suppress(KeyError):
            names.add(grp.getgrgid(number).gr_name)
    return names
