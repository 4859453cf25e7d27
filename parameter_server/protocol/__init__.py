"""The training protocol, as state machines without I/O: frames in, messages out, time an argument.

Start with `messages` for the messages, then `leader` for the rules, then `shard`.
"""
