"""The disk and remote tiers, restarts and takeovers, against their targets."""
