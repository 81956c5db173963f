"""Lists the nodes of the connected Ray cluster, and runs tasks and actors on a specific one."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass(frozen=True)
class ClusterNode:
    hostname: str
    address: str
    ray_name: str  # the address, unless the node was started with a name
    cpus: int
    gpus: int

    @property
    def name(self) -> str:
        return self.hostname if self.ray_name == self.address else self.ray_name

    @property
    def aliases(self) -> tuple[str, ...]:
        """All names by which a user may refer to the node."""
        return self.hostname, self.address, self.ray_name


def list_live_nodes() -> dict[str, ClusterNode]:
    """Return the nodes by ID. Nodes may join and leave during a search."""
    return {node["NodeID"]: _parse_node(node) for node in ray.nodes() if node["Alive"]}


def _parse_node(node: dict[str, Any]) -> ClusterNode:
    return ClusterNode(
        hostname=node["NodeManagerHostname"],
        address=node["NodeManagerAddress"],
        ray_name=node["NodeName"],
        cpus=int(node["Resources"].get("CPU", 0)),
        gpus=int(node["Resources"].get("GPU", 0)),
    )


def get_local_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def pin_to_node(node_id: str, function_or_class: Any, **options: Any) -> Any:
    """Return a remote function or actor class that runs on `node_id`, and reserves none of its CPUs."""
    affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function_or_class).options(num_cpus=0, scheduling_strategy=affinity, **options)


def summarize_remote_error(error: BaseException) -> str:
    """Return the last line of a Ray error, whose text may begin with a remote traceback."""
    return str(error).strip().rpartition("\n")[2]
