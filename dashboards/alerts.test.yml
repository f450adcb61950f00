# Each alert fires for the series named "yes", and for no other.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: near the limit, for long
    interval: 1m
    input_series:
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="yes", gpu="0", instance="n"}', values: 98+0x20 }
      - { series: 'memwarden_gpu_memory_limit_bytes{tenant="yes", gpu="0", instance="n"}', values: 100+0x20 }
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="below"}', values: 90+0x20 }
      - { series: 'memwarden_gpu_memory_limit_bytes{tenant="below"}', values: 100+0x20 }
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="briefly"}', values: 10+0x10 99+0x9 }
      - { series: 'memwarden_gpu_memory_limit_bytes{tenant="briefly"}', values: 100+0x20 }
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="unlimited"}', values: 99+0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: MemwardenNearLimit
        exp_alerts:
          - exp_labels: { severity: info, tenant: "yes", gpu: "0", instance: "n" }
            exp_annotations:
              summary: yes uses 98% of its limit on GPU 0 of n
              description: Its next allocations may get out of memory. A framework that keeps a cache is often this full on purpose.

  - name: refused lately, also in a job that was scraped only once
    interval: 1m
    input_series:
      - { series: 'memwarden_refusals_total{tenant="yes", gpu="0", instance="n"}', values: 2+0x25 3+0x4 }
      - { series: 'memwarden_refusals_total{tenant="yes", gpu="1", instance="n"}', values: _x25 1 stale }
      - { series: 'memwarden_refusals_total{tenant="long ago"}', values: 0 5+0x29 }
      - { series: 'memwarden_refusals_total{tenant="across an outage"}', values: 5+0x5 _x20 5+0x4 }
      - { series: 'memwarden_refusals_total{tenant="never"}', values: _x25 0+0x5 }
    alert_rule_test:
      - eval_time: 30m
        alertname: MemwardenRefused
        exp_alerts:
          - exp_labels: { severity: warning, tenant: "yes", gpu: "0", instance: "n" }
            exp_annotations:
              summary: yes was refused memory on GPU 0 of n
              description: &refused On the node, `memwarden events` shows who held what at that moment.
          - exp_labels: { severity: warning, tenant: "yes", gpu: "1", instance: "n" }
            exp_annotations:
              summary: yes was refused memory on GPU 1 of n
              description: *refused
      - { eval_time: 40m, alertname: MemwardenRefused, exp_alerts: [] }

  - name: breached lately, also in a job that was scraped only once
    interval: 1m
    input_series:
      - { series: 'memwarden_breaches_total{tenant="yes", gpu="0", instance="n"}', values: 0+0x25 1+0x4 }
      - { series: 'memwarden_breaches_total{tenant="yes", gpu="1", instance="n"}', values: _x25 1 stale }
      - { series: 'memwarden_breaches_total{tenant="long ago"}', values: 0 1+0x29 }
    alert_rule_test:
      - eval_time: 30m
        alertname: MemwardenBreached
        exp_alerts:
          - exp_labels: { severity: critical, tenant: "yes", gpu: "0", instance: "n" }
            exp_annotations:
              summary: yes grew past its ceiling on GPU 0 of n
              description: &breached Its breach policy has acted. On the node, `memwarden events` names the process.
          - exp_labels: { severity: critical, tenant: "yes", gpu: "1", instance: "n" }
            exp_annotations:
              summary: yes grew past its ceiling on GPU 1 of n
              description: *breached

  - name: witnesses far apart, either way, in bytes and in proportion
    interval: 1m
    input_series:
      - { series: 'memwarden_gpu_memory_witness_difference_bytes{tenant="yes", gpu="0", instance="n"}', values: -1073741824+0x20 }
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="yes", gpu="0", instance="n"}', values: 4e9+0x20 }
      - { series: 'memwarden_gpu_memory_witness_difference_bytes{tenant="small"}', values: 1e8+0x20 }
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="small"}', values: 2e8+0x20 }
      - { series: 'memwarden_gpu_memory_witness_difference_bytes{tenant="large"}', values: 1e9+0x20 }
      - { series: 'memwarden_gpu_memory_used_bytes{tenant="large"}', values: 7e10+0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: MemwardenWitnessesDisagree
        exp_alerts:
          - exp_labels: { severity: warning, tenant: "yes", gpu: "0", instance: "n" }
            exp_annotations:
              summary: NVML and eBPF are 1GiB apart for yes on GPU 0 of n
              description: The larger figure counts. See memwarden_ebpf_gaps_total, and whether the tenant held memory before the monitor started.

  - name: a gate that has fallen to one that does not refuse
    interval: 1m
    input_series:
      - { series: 'memwarden_gate_strength{instance="yes"}', values: 3+0x10 1+0x9 }
      - { series: 'memwarden_gate_refuses{instance="yes"}', values: 1+0x10 0+0x9 }
      - { series: 'memwarden_gate_strength{instance="still refuses"}', values: 3+0x10 2+0x9 }
      - { series: 'memwarden_gate_refuses{instance="still refuses"}', values: 1+0x20 }
      - { series: 'memwarden_gate_strength{instance="always weak"}', values: 0+0x20 }
      - { series: 'memwarden_gate_refuses{instance="always weak"}', values: 0+0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: MemwardenGateWeakened
        exp_alerts:
          - exp_labels: { severity: warning, instance: "yes" }
            exp_annotations:
              summary: The gate on yes is weaker than it was, and does not refuse
              description: On the node, `memwarden status` and `memwarden doctor` give the cause.

  - name: a monitor that has stopped answering, or never has
    interval: 1m
    input_series:
      - { series: 'up{job="gpu", instance="yes"}', values: 1+0x5 0+0x14 }
      - { series: 'memwarden_build_info{job="gpu", instance="yes"}', values: 1+0x5 stale }
      - { series: 'up{job="monitoring/memwarden", instance="yes"}', values: 0+0x20 }
      - { series: 'up{job="memwarden", instance="restarted"}', values: 1+0x18 0 1 }
      - { series: 'up{job="gpu", instance="another exporter"}', values: 0+0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: MemwardenMonitorDown
        exp_alerts:
          - exp_labels: { severity: critical, job: gpu, instance: "yes" }
            exp_annotations: &down
              summary: The monitor on yes does not answer
              description: A kernel gate stays up, but processes get no new leases and new containers get no limit.
          - exp_labels: { severity: critical, job: monitoring/memwarden, instance: "yes" }
            exp_annotations: *down
