#!/usr/bin/env bash
# Submit a job's driver to PBS. With --cluster, the driver then submits the workers.
#
#   jobs/submit-pbs.sh jobs/photo-archive.toml --cluster cluster-configs/pbs.yaml
#
# DRIVER_QUEUE, DRIVER_WALLTIME, DRIVER_CORES and DRIVER_MEMORY configure the driver job.
# If the driver reaches its wall-time limit, submit it again to resume the job.
set -euo pipefail

[[ -f ${1:-} ]] || { echo "Usage: $0 JOB.toml [OPTION...]" >&2; exit 2; }
executable=$(command -v kmeans-dask) || { echo "kmeans-dask is not on the PATH." >&2; exit 1; }

qsub -N kmeans-dask -j oe -V -S /bin/bash ${DRIVER_QUEUE:+-q "$DRIVER_QUEUE"} \
    -l "walltime=${DRIVER_WALLTIME:-24:00:00}" \
    -l "select=1:ncpus=${DRIVER_CORES:-2}:mem=${DRIVER_MEMORY:-4gb}" <<SCRIPT
cd $(printf '%q' "$PWD") || exit 1
exec $(printf '%q ' "$executable" run "$@")
SCRIPT
