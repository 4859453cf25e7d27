"""The leader's commands to the shards, kept until every shard has heard them."""

from collections import deque

from parameter_server.protocol.messages import (
    Command,
    Commit,
    Confirm,
    Outbox,
    Publish,
    server_address,
)


class Log:
    def __init__(self, shards: int, outbox: Outbox) -> None:
        self.moved_at = 0.0
        self._addresses = [server_address(shard) for shard in range(shards)]
        self._heard = [0] * shards
        self._unheard: deque[Command] = deque()
        self._written = 0
        self._outbox = outbox

    @property
    def is_heard(self) -> bool:
        return not self._unheard

    def append(self, action: Commit | Publish | Confirm, now: float) -> None:
        if self.is_heard:
            self.moved_at = now
        self._written += 1
        self._unheard.append(command := Command(self._written, action))
        for address in self._addresses:
            self._outbox[address].append(command)

    def hear(self, shard: int, number: int, now: float) -> None:
        self._heard[shard] = max(self._heard[shard], number)
        while self._unheard and self._unheard[0].number <= min(self._heard):
            self._unheard.popleft()
            self.moved_at = now

    def confirm(self, now: float) -> None:
        """Ask for an answer, when no vote is to come that would carry one."""
        if self._unheard and not isinstance(self._unheard[-1].action, Confirm):
            self.append(Confirm(), now)

    def repeat(self, now: float) -> None:
        """Send again what may have been lost, and ask for an answer."""
        for address, heard in zip(self._addresses, self._heard, strict=True):
            self._outbox[address].extend(each for each in self._unheard if each.number > heard)
        self.append(Confirm(), now)
        self.moved_at = now
