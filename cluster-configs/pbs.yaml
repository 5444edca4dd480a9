# One PBS job per worker. The worker count adapts to the number of pending tasks.
# Requires kmeans-dask[jobqueue,tls], in an environment that the compute nodes share.
module: dask_jobqueue
class: PBSCluster
adapt: {minimum: 1, maximum: 16}
tls: true  # Without TLS, anyone who can connect to the scheduler can run code as your user.
kwargs:
  queue: workq
  cores: 16
  processes: 1  # The kernels release the GIL. For many small files, use one process per 4 cores.
  memory: 32GB
  resource_spec: select=1:ncpus=16:mem=32gb
  walltime: "04:00:00"
  interface: ib0  # The interface to listen on; see `ip -brief address`. Default: loopback only.
  log_directory: worker-logs
  # Retire each worker before its wall-time limit, so that its cached blocks move to other workers.
  worker_extra_args: [--lifetime, 230m, --lifetime-stagger, 5m]
