apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenbook-console
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: console }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: console }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: console
          image: tokenbook
          args: [serve, --host, 0.0.0.0, --port, "8710"]
          envFrom:
            - secretRef: { name: tokenbook }
            - secretRef: { name: tokenbook-console }
          ports:
            - { name: http, containerPort: 8710 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          # /healthz fails while ClickHouse is unavailable, which a restart would not fix.
          livenessProbe:
            tcpSocket: { port: http }
            periodSeconds: 15
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp } # temporary files of uploaded bills
      volumes:
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: tokenbook-console
spec:
  selector: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: console }
  ports:
    - { name: http, port: 8710, targetPort: http }
