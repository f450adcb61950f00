{{- define "memwarden.name" -}}
{{ contains "memwarden" .Release.Name | ternary .Release.Name (print .Release.Name "-memwarden") | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "memwarden.selector" -}}
app.kubernetes.io/name: memwarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "memwarden.labels" -}}
{{ include "memwarden.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list: the chart's context, what to add to the name, and more labels. */}}
{{- define "memwarden.metadata" -}}
{{- $ := first . -}}
name: {{ include "memwarden.name" $ }}{{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- merge (include "memwarden.labels" $ | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{- define "memwarden.image" -}}
{{- $repository := required "set image.repository to an image built from deploy/Containerfile" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What `serve` and `uninstall` both need of the node. */}}
{{- define "memwarden.access" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
  {{- if not .Values.driver.root }}
  - name: NVIDIA_VISIBLE_DEVICES
    value: all
  - name: NVIDIA_DRIVER_CAPABILITIES
    value: utility
  {{- end }}
securityContext:
  runAsUser: 0
  readOnlyRootFilesystem: true
  {{- if .Values.driver.root }}
  # Kubernetes has no other way to allow a device that does not exist yet.
  privileged: true
  {{- else }}
  capabilities:
    drop: [ALL]
    add:
      - SYS_ADMIN # eBPF, an image's own /etc/ld.so.preload, the driver's own limits
      - SYS_CHROOT # joining a container's mounts, to read that file
      - SYS_PTRACE # other users' entries in /proc
      - DAC_OVERRIDE # their lease pages
      - KILL # the breach policy
  seccompProfile:
    type: RuntimeDefault
  # The default profiles keep a container from looking at processes outside it.
  appArmorProfile:
    type: Unconfined
  seLinuxOptions:
    type: spc_t
  {{- end }}
volumeMounts:
  - name: config
    mountPath: /etc/memwarden
    readOnly: true
  - name: run
    mountPath: /run/memwarden
  # The gate is pinned here, and so outlives the pod.
  - name: bpf
    mountPath: /sys/fs/bpf
  - name: cgroups
    mountPath: /sys/fs/cgroup
  - name: nri
    mountPath: {{ dir .Values.host.nriSocket | quote }}
    readOnly: true
  # At the host's own path, which the monitor hands to the runtime.
  - name: state
    mountPath: {{ .Values.host.stateFolder | quote }}
  {{- with .Values.driver.root }}
  # The folder above, so that a driver that is mounted later, or anew, is seen.
  - name: driver
    mountPath: {{ dir . | quote }}
    mountPropagation: HostToContainer
    readOnly: true
  {{- end }}
{{- end }}
