# Allows the driver pod of submit-kubernetes.sh to create a Dask cluster in its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kmeans-dask}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kmeans-dask}
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups, daskworkergroups/scale, daskautoscalers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods, pods/status, pods/log, services]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kmeans-dask}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kmeans-dask}
subjects:
  - {kind: ServiceAccount, name: kmeans-dask}
