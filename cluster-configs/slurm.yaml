# One SLURM job per worker. Jobs that reach their wall-time limit are replaced.
# Requires kmeans-dask[jobqueue,tls], in an environment that the compute nodes share.
module: dask_jobqueue
class: SLURMCluster
scale: 8
tls: true  # Without TLS, anyone who can connect to the scheduler can run code as your user.
kwargs:
  queue: normal
  cores: 16
  processes: 1  # The kernels release the GIL. For many small files, use one process per 4 cores.
  memory: 32GB
  walltime: "04:00:00"
  interface: ib0  # The interface to listen on; see `ip -brief address`. Default: loopback only.
  log_directory: worker-logs
  # Retire each worker before its wall-time limit, so that its cached blocks move to other workers.
  worker_extra_args: [--lifetime, 230m, --lifetime-stagger, 5m]
