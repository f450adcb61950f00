{{- /* A node that is labelled with the other mode gets its pod from a second DaemonSet. */}}
{{- $other := eq .Values.mode "audit" | ternary "enforce" "audit" }}
{{- range $isLabelled := list false true }}
{{- $component := $isLabelled | ternary "labelled" "default" }}
{{- with $ }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "memwarden.metadata" (list . ($isLabelled | ternary "-labelled" "") dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "memwarden.selector" . | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  template:
    metadata:
      labels:
        {{- include "memwarden.labels" . | nindent 8 }}
        app.kubernetes.io/component: {{ $component }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "memwarden.name" . }}
      automountServiceAccountToken: {{ .Values.kubernetesEvents }}
      # A client's tenant is found from its pid.
      hostPID: true
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: memwarden.io/mode
                    operator: {{ $isLabelled | ternary "In" "NotIn" }}
                    values: [{{ $other }}]
      {{- if .Values.uninstall }}
      initContainers:
        - name: uninstall
          {{- include "memwarden.image" . | nindent 10 }}
          command: [memwarden, uninstall]
          {{- include "memwarden.access" . | nindent 10 }}
      # A ready pod tells `helm upgrade --wait` that its node is clean.
      containers:
        - name: done
          {{- include "memwarden.image" . | nindent 10 }}
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      {{- else }}
      containers:
        - name: memwarden
          {{- include "memwarden.image" . | nindent 10 }}
          command: [memwarden]
          args: [serve, --config, /etc/memwarden/{{ $isLabelled | ternary $other .Values.mode }}.toml]
          {{- include "memwarden.access" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - name: metrics
              containerPort: {{ int .Values.metrics.port }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
      {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "memwarden.name" . }}
        - name: run
          hostPath: {path: /run/memwarden, type: DirectoryOrCreate}
        - name: bpf
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: nri
          hostPath: {path: {{ dir .Values.host.nriSocket | quote }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.host.stateFolder | quote }}, type: DirectoryOrCreate}
        {{- with .Values.driver.root }}
        - name: driver
          hostPath: {path: {{ dir . | quote }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
{{- end }}
