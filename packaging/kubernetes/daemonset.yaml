# Checks each GPU node every two minutes, for the node exporter's textfile collector. A pod is
# ready while its node's report is fresh, and neither fails nor is incomplete.
# Set the image, the nodeSelector and the textfile volume's path; see docs/monitoring.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mori
  labels: {app.kubernetes.io/name: mori}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: mori}
  # The pods of sick nodes are never ready, and would hold up an update.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 100%}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mori}
    spec:
      nodeSelector: {feature.node.kubernetes.io/amd-gpu: "true"}
      tolerations: [{operator: Exists}]
      automountServiceAccountToken: false
      hostNetwork: true
      hostPID: true
      containers:
        - name: mori
          image: your-image-with-mori
          command:
            - sh
            - -c
            - |
              while :; do
                timeout -k 5 120 mori check --passive --scope node --format prometheus \
                  -o "$TEXTFILE_DIR/mori.prom" $CHECK_OPTIONS
                sleep 120
              done
          env:
            - {name: TEXTFILE_DIR, value: /textfile}
            - {name: CHECK_OPTIONS, value: ""}
            - {name: MORI_TOOL_TIMEOUT, value: "20"}
          readinessProbe:
            exec:
              command:
                - sh
                - -c
                - find "$TEXTFILE_DIR/mori.prom" -mmin -10 | xargs -r cat | grep -qx 'mori_verdict [02]'
            periodSeconds: 30
            timeoutSeconds: 5
          # It opens every NIC and GPU. Asking for them as resources would take them from jobs.
          securityContext: {privileged: true, runAsUser: 0}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: textfile, mountPath: /textfile}
            - {name: profile, mountPath: /etc/mori, readOnly: true}
            - {name: records, mountPath: /var/lib/mori, readOnly: true}
            - {name: sys, mountPath: /sys}
      volumes:
        - {name: textfile, hostPath: {path: /var/lib/prometheus/node-exporter, type: DirectoryOrCreate}}
        - {name: profile, hostPath: {path: /etc/mori, type: DirectoryOrCreate}}
        - {name: records, hostPath: {path: /var/lib/mori, type: DirectoryOrCreate}}
        # With the host's configfs and debugfs, which have bnxt's DCQCN.
        - {name: sys, hostPath: {path: /sys, type: Directory}}
