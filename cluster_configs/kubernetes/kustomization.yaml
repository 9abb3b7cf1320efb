# A coordinator and three GPU workers: two stages and a spare. docs/deployment.md has the steps.

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [coordinator.yaml, workers.yaml, network-policy.yaml]
images:
  - name: ftcluster
    newName: ftcluster  # where you pushed the image
    newTag: 0.1.0
configMapGenerator:  # its name gets a hash, so a new cluster.yaml restarts the coordinator
  - name: ftcoord
    files: [cluster.yaml]
