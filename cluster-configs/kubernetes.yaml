# Pods created by the Dask operator, which must be installed. Requires kmeans-dask[kubernetes].
# Build the image from the Dockerfile in this directory. The scheduler listens on the pod network
# without TLS, so restrict access to the namespace with a NetworkPolicy.
module: dask_kubernetes.operator
class: KubeCluster
adapt: {minimum: 2, maximum: 20}
kwargs:
  quiet: true
  shutdown_on_close: true
  # A complete DaskCluster resource, because KubeCluster has no argument for volumes.
  custom_cluster_spec:
    apiVersion: kubernetes.dask.org/v1
    kind: DaskCluster
    metadata: {name: kmeans-dask}
    spec:
      idleTimeout: 3600  # Shuts the cluster down if the driver is killed.
      worker:
        replicas: 2
        spec:
          containers:
            - name: worker
              image: &image registry.example.org/kmeans-dask:latest
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "8"]
              resources:
                limits: {cpu: "8", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: kmeans-dask-data}  # ReadWriteMany
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --host, 0.0.0.0]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: kmeans-dask, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
            - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
