"""A worker's loop, called directly: no Ray is started."""

from contextlib import closing

import numpy as np

from parameter_server.protocol.messages import Frame, PullRows, Rows
from parameter_server.protocol.serialization import Delivery
from parameter_server.transport.actor import Channels
from workers.backends.ray.actors import WorkerLoop


def test_late_answers_to_earlier_pulls_are_ignored(monkeypatch):
    def answer(server, request):
        return Delivery(Frame(server, 0, [Rows(request, np.full(1, request))]), 8)

    loop = WorkerLoop("worker-0", "here", Channels(False, None), None, np)
    with closing(loop.endpoint):
        arrivals = iter([[answer("server-1", 6)], [answer("server-0", 6)], [answer("server-0", 7)]])
        monkeypatch.setattr(loop.endpoint, "receive", lambda until: next(arrivals))
        answers = loop._pull({"server-0": PullRows(7, 0, "table", np.zeros(1, int))})
    assert {server: each.frame.messages[0].rows[0] for server, each in answers.items()} == {
        "server-0": 7
    }
