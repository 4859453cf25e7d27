"""Whether a cluster may yet grow. Ray tells no limits, only what its autoscaler is doing."""

import json
import re
import time
from enum import Enum, auto

from ray._private import ray_constants
from ray.experimental import internal_kv

from workers.backends.ray import internals, liveness

_RECENT_SECONDS = 300
# A cluster started by hand has an autoscaler too, which only watches, and names its nodes so.
_WATCHED_ONLY = re.compile("node_[0-9a-f]{56}")


class Growth(Enum):
    NEVER = auto()
    UNKNOWN = auto()  # no autoscaler has reported yet
    POSSIBLE = auto()  # there is an autoscaler, which is starting no node just now
    UNDER_WAY = auto()  # it is starting one, or trying to


def growth() -> Growth:
    return Growth.NEVER if internals.is_head() else liveness.bounded(_reported)


def _reported() -> Growth:
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return _second_version() if is_autoscaler_v2(fetch_from_server=True) else _first_version()


def _first_version() -> Growth:
    status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    if not (report := json.loads(status or "{}").get("autoscaler_report")):
        return Growth.UNKNOWN
    if any(map(_WATCHED_ONLY.fullmatch, report["active_nodes"])):
        return Growth.NEVER
    offers = report["node_availability_summary"]["node_availabilities"].values()
    is_refused = any(not offer["is_available"] for offer in offers)  # say, no spot machines
    is_starting = report["pending_nodes"] or any(report["pending_launches"].values())
    return Growth.UNDER_WAY if is_starting or is_refused else Growth.POSSIBLE


def _second_version() -> Growth:
    from ray.core.generated import autoscaler_pb2

    answer = internal_kv.internal_kv_get_gcs_client().get_cluster_status()  # type: ignore[no-untyped-call]
    status = autoscaler_pb2.GetClusterStatusReply.FromString(answer)  # type: ignore[attr-defined]
    nodes, state = status.cluster_resource_state.node_states, status.autoscaling_state
    if not any(node.instance_id or node.ray_node_type_name for node in nodes):
        return Growth.NEVER
    if not state.ByteSize():
        return Growth.UNKNOWN
    failures = state.failed_instance_requests
    is_refused = any(time.time() - each.failed_ts < _RECENT_SECONDS for each in failures)
    is_starting = state.pending_instances or state.pending_instance_requests
    return Growth.UNDER_WAY if is_starting or is_refused else Growth.POSSIBLE
