"""The channel between nodes: ZeroMQ, whose own thread moves the bytes while the actor computes."""

from parameter_server.transport.tcp.channel import TcpChannel
from parameter_server.transport.tcp.settings import TcpSettings, users_ports

__all__ = ["TcpChannel", "TcpSettings", "users_ports"]
