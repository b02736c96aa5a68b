apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenbook-worker
spec:
  replicas: 2 # at most as many as the topic has partitions
  selector:
    matchLabels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: worker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: tokenbook
          args: [worker, --rules, /etc/tokenbook/rules.toml, --host, 0.0.0.0, --port, "8711"]
          envFrom:
            - secretRef: { name: tokenbook }
            - secretRef: { name: tokenbook-worker, optional: true } # the alert channels' secrets
          ports:
            - { name: health, containerPort: 8711 }
          startupProbe:
            httpGet: { path: /livez, port: health }
            periodSeconds: 2
            failureThreshold: 60
          # /healthz also fails on an error that needs an operator, such as a missing grant.
          readinessProbe:
            httpGet: { path: /healthz, port: health }
            timeoutSeconds: 5
          # /livez fails only when the worker is stuck, which a restart fixes.
          livenessProbe:
            httpGet: { path: /livez, port: health }
            periodSeconds: 15
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 768Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: rules, mountPath: /etc/tokenbook, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: rules, configMap: { name: tokenbook-rules } }
        - { name: tmp, emptyDir: {} }
