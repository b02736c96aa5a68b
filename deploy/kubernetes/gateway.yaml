# A StatefulSet, so that the journal of a pod that is deleted during a Kafka outage is shipped by its replacement.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tokenbook-gateway
spec:
  replicas: 2
  serviceName: tokenbook-gateway
  selector:
    matchLabels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: gateway }
    spec:
      terminationGracePeriodSeconds: 90 # the pause before SIGTERM, 60 s of draining, and the final flush
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # a journal must stay private to its user
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: tokenbook
          args: [gateway, --host, 0.0.0.0, --port, "8712"]
          env:
            - { name: TOKENBOOK_URL, value: "http://tokenbook-console:8710" } # checks the callers' tokens
            - { name: TOKENBOOK_JOURNAL, value: /var/lib/tokenbook }
          envFrom:
            - secretRef: { name: tokenbook-producer } # TOKENBOOK_KAFKA, and its credentials
            - secretRef: { name: tokenbook-gateway, optional: true } # upstreams, and a token to enforce budgets
          ports:
            - { name: http, containerPort: 8712 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 15
            periodSeconds: 15
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # until the Service no longer sends connections to this pod
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: journal, mountPath: /var/lib/tokenbook }
  volumeClaimTemplates:
    - metadata: { name: journal }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 3Gi } } # more than the journal's limit of 2 GiB
---
apiVersion: v1
kind: Service
metadata:
  name: tokenbook-gateway
spec:
  selector: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: gateway }
  ports:
    - { name: http, port: 8712, targetPort: http }
