"""A server's side of the Ray channel, called directly: no Ray is started."""

from contextlib import closing

from parameter_server.protocol.messages import Idle
from parameter_server.transport import ray_calls
from parameter_server.transport.channel import Endpoint


def test_a_held_frame_goes_only_to_a_call_of_its_generation(monkeypatch):
    monkeypatch.setattr(ray_calls, "_HOLD_SECONDS", 0)
    with closing(Endpoint("server", "here", ray_calls.RayChannel)) as server:

        def replies(generation):
            return len(server.fallback.exchange(("client", generation, "here"), b""))

        server.begin(1, {})
        server.send({"client": [Idle()]})
        server.begin(2, {})
        assert (replies(1), replies(2)) == (0, 0)
        server.send({"client": [Idle()]})
        assert (replies(1), replies(2)) == (0, 1)


def test_a_single_call_does_not_draw_the_replies_away_from_another_channel(monkeypatch):
    monkeypatch.setattr(ray_calls, "_HOLD_SECONDS", 0)
    with closing(Endpoint("server", "here", ray_calls.RayChannel)) as server:
        callers = []
        monkeypatch.setattr(server, "on_call", lambda client, node: callers.append(client))
        server.fallback.exchange(("once", 0, None), b"")
        server.fallback.exchange(("for good", 0, "there"), b"")
        server.receive(0)
        assert callers == ["for good"]
