"""The leader's commands to the shards, kept until every shard has acknowledged them."""

from collections import deque

from parameter_server.protocol.messages import Action, Command, Confirm, Outbox, server_address


class CommandLog:
    """State: the unacknowledged commands, each shard's last ack, and when those last changed."""

    def __init__(self, shards: int, outbox: Outbox) -> None:
        self.progress_at = 0.0
        self._addresses = [server_address(shard) for shard in range(shards)]
        self._acked = [0] * shards
        self._unacked: deque[Command] = deque()
        self._written = 0
        self._outbox = outbox

    @property
    def is_acked(self) -> bool:
        return not self._unacked

    def append(self, action: Action, now: float) -> None:
        if self.is_acked:
            self.progress_at = now
        self._written += 1
        self._unacked.append(command := Command(self._written, action))
        for address in self._addresses:
            self._outbox[address].append(command)

    def acknowledge(self, shard: int, number: int, now: float) -> None:
        self._acked[shard] = max(self._acked[shard], number)
        while self._unacked and self._unacked[0].number <= min(self._acked):
            self._unacked.popleft()
            self.progress_at = now

    def confirm(self, now: float) -> None:
        """Ask for an ack, when no vote is due that would carry one."""
        if self._unacked and not isinstance(self._unacked[-1].action, Confirm):
            self.append(Confirm(), now)

    def resend(self, now: float) -> None:
        """Resend what may have been lost, and ask for an ack."""
        for address, acked in zip(self._addresses, self._acked, strict=True):
            self._outbox[address].extend(each for each in self._unacked if each.number > acked)
        self.append(Confirm(), now)
        self.progress_at = now
