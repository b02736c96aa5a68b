apiVersion: batch/v1
kind: Job
metadata:
  name: tokenbook-migrate
spec:
  backoffLimit: 6 # an interrupted migration resumes
  ttlSecondsAfterFinished: 600 # a Job is immutable, so it must be deleted before the next release
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenbook, app.kubernetes.io/component: migrate }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: migrate
          image: tokenbook
          args: [migrate] # for replicated tables, add: --cluster, NAME
          envFrom:
            - secretRef: { name: tokenbook }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
