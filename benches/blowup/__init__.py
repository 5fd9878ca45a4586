"""The HBM-versus-DRAM prefill blowup: reproduced, explained and removed. See docs/blowup.md."""
