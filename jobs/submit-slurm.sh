#!/usr/bin/env bash
# Submit a job's driver to SLURM. With --cluster, the driver then submits the workers.
#
#   jobs/submit-slurm.sh jobs/photo-archive.toml --cluster cluster-configs/slurm.yaml
#
# SBATCH_PARTITION, SBATCH_TIMELIMIT, DRIVER_CORES and DRIVER_MEMORY configure the driver job.
# If the driver reaches its wall-time limit, submit it again to resume the job.
set -euo pipefail

[[ -f ${1:-} ]] || { echo "Usage: $0 JOB.toml [OPTION...]" >&2; exit 2; }
executable=$(command -v kmeans-dask) || { echo "kmeans-dask is not on the PATH." >&2; exit 1; }

# SIGTERM 60 s before the limit gives the driver time to save its state and cancel the worker jobs.
sbatch --job-name=kmeans-dask --output=kmeans-dask-%j.log --signal=B:TERM@60 \
    --time="${SBATCH_TIMELIMIT:-24:00:00}" \
    --cpus-per-task="${DRIVER_CORES:-2}" --mem="${DRIVER_MEMORY:-4G}" <<SCRIPT
#!/usr/bin/env bash
# Worker jobs must not inherit the driver's queue and limits.
unset SBATCH_PARTITION SBATCH_TIMELIMIT SLURM_MEM_PER_NODE SLURM_CPUS_PER_TASK
exec $(printf '%q ' "$executable" run "$@")
SCRIPT
