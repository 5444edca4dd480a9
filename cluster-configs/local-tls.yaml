# A local cluster with TLS, which other users of this machine cannot connect to.
# Requires kmeans-dask[tls].
class: LocalCluster
adapt: {minimum: 1, maximum: 4}
tls: true  # Generates temporary certificates. To use your own certificates:
# tls: {ca_file: certs/dask.pem, cert: certs/dask.pem, key: certs/dask.key}
