"""How Ray Serve scales a range of replicas. It copies this file to its controller, so the file stands alone."""

import math
from typing import Any

DEMAND = "precast_demand"


def wanted_replicas(context: Any) -> tuple[int, dict[str, Any]]:
    """Return as many replicas as their requests have lately filled. Serve applies the range and the delays."""
    demands = (context.aggregated_metrics or {}).get(DEMAND)
    return math.ceil(sum(demands.values())) if demands else context.target_num_replicas, {}
