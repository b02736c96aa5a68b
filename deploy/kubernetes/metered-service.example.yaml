# An example service. The journal volume outlives the container, and the sidecar ships what a crash leaves in it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: support-api
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: support-api }
  template:
    metadata:
      labels: { app.kubernetes.io/name: support-api }
    spec:
      terminationGracePeriodSeconds: 60 # the service's own shutdown, and then the sidecar's last drain
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001 # any user, but the same for both containers: a journal is private to its user
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: ship
          image: registry.example.com/tokenbook:0.1.0
          restartPolicy: Always # a sidecar: it starts before the service, and stops after it
          args: [ship, --timeout, "20"]
          env:
            - { name: TOKENBOOK_JOURNAL, value: /var/lib/tokenbook }
          envFrom:
            - secretRef: { name: tokenbook-producer } # TOKENBOOK_KAFKA, and its credentials
          resources:
            requests: { cpu: 10m, memory: 64Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: journal, mountPath: /var/lib/tokenbook }
      containers:
        - name: service
          image: registry.example.com/support-api:1.0.0
          command: [tokenbook, run, --, python, app.py] # or call tokenbook.init() in it
          env:
            - { name: TOKENBOOK_JOURNAL, value: /var/lib/tokenbook }
          envFrom:
            - secretRef: { name: tokenbook-producer }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: journal, mountPath: /var/lib/tokenbook }
      volumes:
        # Larger than the journal's 2 GiB limit, because a pod that exceeds `sizeLimit` is evicted.
        - { name: journal, emptyDir: { sizeLimit: 3Gi } }
