# No other built-in constraint admits NET_ADMIN with a hostPath. The pod still gets only what
# it asks for.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ikeep-standby
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ikeep-standby
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ikeep-standby
subjects:
  - kind: ServiceAccount
    name: ikeep-standby
