"""The daemon's peak memory with full tiers, under the limit that the Helm chart sets."""
