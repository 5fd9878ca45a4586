# Alerts for kvcache daemons. docs/reference/monitoring.md says what to do about each.
# None is critical: vLLM serves without its cache, only more slowly.
groups:
  - name: kvcache
    rules:
      # This rule recognises a daemon by its metrics, so the scrape job can have any name.
      - alert: KVCacheDown
        expr: up == 0 and on (job, instance) max_over_time(kvcache_build_info[1d])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "kvcache on {{ $labels.instance }} cannot be scraped"
          description: If it is down, its engines compute every prompt that they do not hold themselves.

      - alert: KVCacheRestarting
        expr: resets(kvcache_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "kvcache on {{ $labels.instance }} has restarted {{ $value }} times in 30 minutes"
          description: Read its log, and check that its memory limit leaves room for the pool.

      - alert: KVCacheTierFault
        expr: kvcache_tier_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier on {{ $labels.instance }} is off or takes no writes"
          description: "`kvcache top` gives the reason. The other tiers still serve."

      - alert: KVCacheCorruptBlocks
        expr: increase(kvcache_tier_corrupt_blocks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier on {{ $labels.instance }} has returned damaged blocks"
          description: They counted as misses. Unless the host has just crashed, check the device or server.

      - alert: KVCacheWritesDropped
        expr: rate(kvcache_tier_dropped_blocks_total[5m]) > 0 and kvcache_tier_up == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The {{ $labels.tier }} tier on {{ $labels.instance }} cannot keep up with stores"
          description: Blocks leave DRAM before they are written. Use a faster tier or a larger pool.

      - alert: KVCacheSlowLookups
        expr: >-
          histogram_quantile(0.99, rate(kvcache_operation_duration_seconds_bucket{operation="lookup"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Lookups on {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: By default an engine counts one as a miss after 70 ms. Give the daemon more CPU.

      - alert: KVCacheNoEngines
        expr: kvcache_engines == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "No engine uses kvcache on {{ $labels.instance }}"
          description: Check the socket's path and permissions. vLLM's log says why it does not cache.

      - alert: KVCacheLowHitRate
        expr: >-
          sum without (tier) (increase(kvcache_tier_hit_blocks_total[30m]))
          / (increase(kvcache_looked_up_blocks_total[30m]) > 1000) < 0.05
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "kvcache on {{ $labels.instance }} hits {{ $value | humanizePercentage }} of blocks"
          description: "`kvcache explain` gives the causes of the misses, and a remedy for each."
