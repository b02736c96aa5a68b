# kubectl apply -k deploy. README.md in this directory lists the Secrets that must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/migrate.yaml
  - kubernetes/worker.yaml
  - kubernetes/console.yaml
  - kubernetes/gateway.yaml
images:
  - name: tokenbook
    newName: registry.example.com/tokenbook # your registry
    newTag: 0.1.0
configMapGenerator:
  - name: tokenbook-rules
    files: [rules.toml]
    options:
      disableNameSuffixHash: true # workers reload a changed file without a restart
