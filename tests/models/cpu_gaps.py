"""Fills two gaps that crash vLLM 0.32's CPU backend, with or without a connector."""

import itertools

import torch


def allocate_stage_inputs(runner):
    """A later pipeline stage gets this buffer in a warm-up, which an eager CPU engine skips."""
    runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
        batch_size=runner.max_num_tokens, dtype=runner.dtype, device=runner.device
    )


def add_mamba_checkpoints():
    """Mamba-2 saves a state from the middle of a prefill, with kernels that only GPUs have."""
    from vllm.model_executor.layers.mamba import mamba_mixer2 as mixer

    scan = mixer.mamba_chunk_scan_combined_varlen

    def scan_by_chunk(x, dt, a, b, c, **options):
        if not options["return_intermediate_states"]:
            return scan(x, dt, a, b, c, **options)
        firsts, initial = options["cu_seqlens"].tolist(), options["initial_states"]
        states = []
        for start, stop in itertools.pairwise(options["cu_chunk_seqlens"].tolist()):
            if start not in firsts:
                before = states[-1]
            else:
                before = None if initial is None else initial[firsts.index(start)][None]
            rows = slice(start, stop)
            chunk = {"cu_seqlens": torch.tensor([0, stop - start]), "initial_states": before}
            chunk["out"] = options["out"][rows]
            states.append(scan(x[rows], dt[rows], a, b[rows], c[rows], **options | chunk))
        return torch.cat(states)

    mixer.mamba_chunk_scan_combined_varlen = scan_by_chunk
    mixer.store_prefill_checkpoint = _store_checkpoint


def _store_checkpoint(where, chunks, inputs, conv_pages, states, ssm_pages, firsts, *, state_len):
    for row, offset in enumerate(where.checkpoint_offsets.tolist()):
        if offset > 0:
            page, end = where.state_indices[row], firsts[row] + offset
            conv_pages[page, :, :state_len] = inputs[:, end - state_len : end]
            ssm_pages[page] = states[chunks[row]]
