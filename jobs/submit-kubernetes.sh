#!/usr/bin/env bash
# Submit a job's driver as a Kubernetes Job. With --cluster, the driver then starts the workers.
# Paths are resolved inside the pod, which mounts the persistent volume claim CLAIM at /data.
#
#   IMAGE=registry.example.org/kmeans-dask:latest jobs/submit-kubernetes.sh \
#       /data/jobs/photo-archive.toml --cluster /data/cluster-configs/kubernetes.yaml
#
# Run once per namespace: kubectl apply -f jobs/kubernetes-access.yaml
set -euo pipefail

[[ $# -ge 1 && -n ${IMAGE:-} ]] || { echo "Usage: IMAGE=NAME $0 JOB.toml [OPTION...]" >&2; exit 2; }

# Kubernetes expands $(NAME) in arguments, unless the dollar sign is doubled.
arguments=$(python3 -c '
import json, sys
print(json.dumps([arg.replace("$", "$$") for arg in sys.argv[1:]], ensure_ascii=False))
' run "$@")

kubectl create -f - <<MANIFEST
apiVersion: batch/v1
kind: Job
metadata:
  generateName: kmeans-dask-
spec:
  backoffLimit: 3  # A replacement pod resumes the job from its saved state.
  podFailurePolicy:
    rules:
      - action: FailJob  # Do not retry usage errors or input errors.
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: kmeans-dask
      containers:
        - name: driver
          image: "$IMAGE"
          command: [kmeans-dask]
          args: $arguments
          resources:
            limits: {cpu: "${DRIVER_CORES:-2}", memory: "${DRIVER_MEMORY:-4Gi}"}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: "${CLAIM:-kmeans-dask-data}"}
MANIFEST
