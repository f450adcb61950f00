# memwarden's alerts. Test them with: promtool test rules alerts.test.yml
groups:
  - name: memwarden
    rules:
      - alert: MemwardenNearLimit
        expr: memwarden_gpu_memory_used_bytes / memwarden_gpu_memory_limit_bytes > 0.95
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.tenant }} uses {{ $value | humanizePercentage }} of its limit on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: Its next allocations may get out of memory. A framework that keeps a cache is often this full on purpose.

      # increase() misses a counter that is above zero at its first scrape, as a short job's is.
      - alert: MemwardenRefused
        expr: |
          increase(memwarden_refusals_total[10m]) > 0
          or
          (max_over_time(memwarden_refusals_total[10m]) > 0 unless last_over_time(memwarden_refusals_total[1d] offset 10m))
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tenant }} was refused memory on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: On the node, `memwarden events` shows who held what at that moment.

      - alert: MemwardenBreached
        expr: |
          increase(memwarden_breaches_total[10m]) > 0
          or
          (max_over_time(memwarden_breaches_total[10m]) > 0 unless last_over_time(memwarden_breaches_total[1d] offset 10m))
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.tenant }} grew past its ceiling on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: Its breach policy has acted. On the node, `memwarden events` names the process.

      # The driver's inner buffers always make a small difference for each process.
      - alert: MemwardenWitnessesDisagree
        expr: |
          abs(memwarden_gpu_memory_witness_difference_bytes) > 512 * 1024 * 1024
          and
          abs(memwarden_gpu_memory_witness_difference_bytes) > 0.1 * memwarden_gpu_memory_used_bytes
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "NVML and eBPF are {{ $value | humanize1024 }}B apart for {{ $labels.tenant }} on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: The larger figure counts. See memwarden_ebpf_gaps_total, and whether the tenant held memory before the monitor started.

      - alert: MemwardenGateWeakened
        expr: memwarden_gate_strength < max_over_time(memwarden_gate_strength[1d]) and memwarden_gate_refuses == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The gate on {{ $labels.instance }} is weaker than it was, and does not refuse"
          description: On the node, `memwarden status` and `memwarden doctor` give the cause.

      # A target is a monitor if it has ever answered as one, or if its job is named so.
      - alert: MemwardenMonitorDown
        expr: |
          (up == 0 and on (job, instance) last_over_time(memwarden_build_info[1d]))
          or
          up{job=~".*memwarden.*"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The monitor on {{ $labels.instance }} does not answer"
          description: A kernel gate stays up, but processes get no new leases and new containers get no limit.
