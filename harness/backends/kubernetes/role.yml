# All that the harness needs, in the namespace of its jobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: harness
rules:
  # It patches a Job to renew its deadline, and lists Jobs to find those of a killed run.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, patch, delete]
  # It deletes a pod only when the pod's node does not.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  # Files, variables and results pass through exec. Which verb that takes depends on the version.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Only events say why a Job cannot make its pods.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # The rest is for finding, before any build, what the cluster would refuse. Pods are only tried,
  # in dry runs.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [get]
  # Only a Workload says why Kueue holds its Job back.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
