{{- /* Has each new pod with a GPU memory limit tell the runtime that it requires our NRI plugin. */}}
{{- if and .Values.failClosed (not .Values.uninstall) }}
{{- $api := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}{{ $api = . }}{{ end }}
{{- end }}
{{- if not $api }}
{{- fail "failClosed needs the MutatingAdmissionPolicy API, which this cluster does not serve; docs/kubernetes.md has another way" }}
{{- end }}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ include "memwarden.name" . }}
  labels:
    {{- include "memwarden.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
    namespaceSelector:
      matchExpressions:
        {{- with .Values.exemptNamespaces }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }}}
        {{- end }}
        {{- if eq .Values.mode "audit" }}
        {{- if not .Values.enforcedNamespaces }}
        {{- fail "failClosed would hold back pods that are only audited; set mode=enforce or enforcedNamespaces" }}
        {{- end }}
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .Values.enforcedNamespaces }}}
        {{- end }}
  matchConditions:
    - name: has-a-limit
      expression: >-
        object.metadata.?annotations.orValue({}).exists(name,
          name.matches('^(memwarden.io/|gpu-memory$|gpu-fraction$|nvidia.com/container.*gpu-memory)')) ||
        (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
          container.?resources.?limits.orValue({}).exists(name,
            name.matches('^(nvidia.com/gpumem|volcano.sh/vgpu-memory)')))
  mutations:
    # Of the two spellings that hold for a whole pod, this one takes precedence.
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          [object.metadata.?annotations[?'required-plugins.noderesource.dev/pod']
            .or(object.metadata.?annotations[?'required-plugins.noderesource.dev']).orValue('[]').trim()]
          .map(theirs, Object{metadata: Object.metadata{annotations: {
            'required-plugins.noderesource.dev/pod':
              theirs.contains('memwarden') ? theirs :
              theirs.startsWith('-') ? theirs + '\n- memwarden' :
              theirs.matches('\\w') ? theirs.replace(']', ', memwarden]') : '[memwarden]'
          }}})[0]
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ include "memwarden.name" . }}
  labels:
    {{- include "memwarden.labels" . | nindent 4 }}
spec:
  policyName: {{ include "memwarden.name" . }}
{{- end }}
