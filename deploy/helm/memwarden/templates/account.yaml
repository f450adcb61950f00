apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "memwarden.metadata" (list . "" dict) | nindent 2 }}
{{- if .Values.kubernetesEvents }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "memwarden.name" . }}
  labels:
    {{- include "memwarden.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "memwarden.name" . }}
  labels:
    {{- include "memwarden.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "memwarden.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "memwarden.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
