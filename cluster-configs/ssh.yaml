# Hosts with passwordless SSH access and a shared file system.
# Requires kmeans-dask[ssh] on this machine, and kmeans-dask on every host.
class: SSHCluster
kwargs:
  # The first host runs the scheduler and listens on this host name. Each other host runs a worker.
  hosts: [node1.example.org, node1.example.org, node2.example.org]
  remote_python: /shared/kmeans-dask/bin/python  # Default: the local interpreter's path.
  worker_options:
    nthreads: 8
    memory_limit: 16GB
# Without TLS, anyone who can connect to the scheduler can run code as your user.
# These files must have the same path on every host. docs/clusters.md shows how to create them.
tls: {ca_file: certs/dask.pem, cert: certs/dask.pem, key: certs/dask.key}
