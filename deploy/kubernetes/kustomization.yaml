# The standby for Submariner's gateway nodes. See docs/submariner.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: submariner-operator
resources:
  - standby.yaml
images:
  # Name the image that you pushed. It is the gateway's.
  - name: ikeep-gateway
    newName: localhost/ikeep-gateway
    newTag: latest
# Add "metrics", "openshift" or both.
components: []
