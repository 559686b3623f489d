"""The files with which a package runs on a Ray cluster: an image, a Ray Serve config, and a KubeRay manifest."""

import math
import textwrap

from precast.runtime.cluster.options import RAY_VERSION
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.memory_needs import memory_needs

NAMES = ("Dockerfile.ray", "serve.yaml", "rayservice.yaml")
THREADS = 4
RAY_GIB = 2  # for Ray's own processes and its object store, in each pod
CACHED_TOKENS = 32768  # that a pod's memory is sized for
GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}

DOCKERFILE = f"""FROM python:3.12-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt 'ray[serve]=={RAY_VERSION}' && useradd --create-home precast
COPY precast precast
COPY plan plan
ENV PYTHONPATH=/app RAY_USAGE_STATS_ENABLED=0
USER precast
"""

SERVE = """http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: precast
    import_path: precast.cli.ray_app:build
    route_prefix: /
    args:
      # Those of `precast serve`. The API key is PRECAST_API_KEY, where Ray is started.
      flags: [plan, --replicas, "2", --threads, "{threads}", --target, {device}]
"""

MANIFEST = """# Build and push the image from Dockerfile.ray, and put its name in the two places below. Then:
#   kubectl create secret generic precast --from-literal=api-key=KEY
#   kubectl apply -f rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: precast
spec:
  serveConfigV2: |
{serve}
  rayClusterConfig:
    rayVersion: "{version}"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the front, and no replica
      template:
        spec:
          containers:
            - name: head
              image: precast-ray
              env: &key
                - name: PRECAST_API_KEY
                  valueFrom:
                    secretKeyRef: {{name: precast, key: api-key}}
              resources:
                limits: {{cpu: 2, memory: 4Gi}}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {{}}
        template:
          spec:
            containers:
              - name: replica
                image: precast-ray
                env: *key
                resources:
                  limits: {{cpu: {threads}, memory: {gib}Gi{gpu}}}
"""


def ray_files(plan: Plan) -> dict[str, str]:
    """Return the content of each of `NAMES`, for two replicas of the plan's fastest kind of target."""
    manifest = plan.manifest
    target = manifest.targets[0]
    device = target.name.partition("-")[0]
    sequences = min(max(CACHED_TOKENS // manifest.max_context, 1), target.limits.max_sequences)
    needs = memory_needs(manifest, target, sequences=sequences)
    # A replica's caches take at most half of what the weights leave.
    nbytes = needs.weights if target.needs.gpu else needs.total + needs.kv_cache + needs.recurrent_state
    serve = SERVE.format(threads=THREADS, device=device)
    kuberay = MANIFEST.format(
        serve=textwrap.indent(serve, "    ").rstrip(),
        version=RAY_VERSION,
        threads=THREADS,
        gib=RAY_GIB + math.ceil(nbytes / 2**30),
        gpu=f", {GPU_RESOURCES[device]}: 1" if target.needs.gpu else "",
    )
    return dict(zip(NAMES, (DOCKERFILE, serve, kuberay), strict=True))
