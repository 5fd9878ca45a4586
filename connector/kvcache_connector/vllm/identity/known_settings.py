"""The names of the settings that vLLM 0.19 and 0.30 to 0.36 have.

`facts.py` picks those of them that decide KV. Any setting that is not listed here goes into
the namespace. So list a new one only if `facts.py` picks it, or if it cannot change KV.
"""

_SECTIONS = {
    "vllm_config": """
        additional_config attention_config aux_output_config cache_config compilation_config
        device_config diffusion_config ec_events_config ec_manager_config ec_transfer_config
        engram_config instance_id kernel_config kv_events_config kv_transfer_config load_config
        logging_config lora_config mamba_config model_config model_share_config
        num_hash_lookahead_tokens observability_config offload_config optimization_level
        parallel_config performance_mode profiler_config quant_config reasoning_config
        scheduler_config shutdown_timeout speculative_config structured_outputs_config
        watchdog_config watermark_config weight_transfer_config
    """,
    "model_config": """
        allow_deprecated_quantization allowed_local_media_path allowed_media_domains
        checkpoint_prepare_on_startup code_revision config_format convert disable_cascade_attn
        disable_sliding_window dtype enable_cumem_allocator enable_nccl_comm_suspend
        enable_prompt_embeds enable_return_routed_experts enable_sleep_mode enable_trace_replay
        enforce_eager generation_config hf_config hf_config_path hf_overrides hf_text_config
        hf_token io_processor_plugin is_submodel_config logits_processors logprobs_mode
        masked_token_ids max_logprobs max_model_len model model_class_overrides model_impl
        model_weights multimodal_config override_attention_dtype override_generation_config
        pooler_config quantization quantization_config renderer_num_workers return_sampling_mask
        revision runner seed served_model_name skip_tokenizer_init sleep_mode_backend
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names spec_target_max_model_len
        tokenizer tokenizer_mode tokenizer_revision trust_remote_code use_fp64_gumbel
        word_embeddings_untied_by_checkpoint
    """,
    "multimodal_config": """
        allow_missing_mm_embeddings enable_mm_embeds interleave_mm_strings language_model_only
        limit_per_prompt media_io_kwargs mm_device_do_normalize mm_encoder_attn_backend
        mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_only
        mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb
        mm_processor_cache_type mm_processor_kwargs mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling video_pruning_method
        video_pruning_rate
    """,
    "load_config": """
        device download_dir ignore_patterns load_format model_loader_extra_config
        pt_load_map_location release_weight_page_cache safetensors_load_strategy
        safetensors_prefetch_block_size safetensors_prefetch_num_threads shuffle_safetensors_files
        use_tqdm_on_load
    """,
    "cache_config": """
        block_size cache_dtype cache_hit_alignment_tokens calculate_kv_scales
        cpu_kvcache_space_bytes effective_attention_block_size enable_extensible_kv_cache
        enable_mamba_fine_grained_prefix_cache enable_mamba_shared_prefix_checkpoint
        enable_prefix_caching gpu_memory_utilization hash_block_size is_attention_free
        kv_cache_dtype_skip_layers kv_cache_layout kv_cache_max_concurrency kv_cache_memory_bytes
        kv_cache_size_tokens kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill
        mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_page_size_padded
        mamba_ssm_cache_dtype num_cpu_blocks num_gpu_blocks num_gpu_blocks_override
        prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
        replayssm_buffer_len simple_cpu_offload_num_blocks skip_page_size_padded sliding_window
        sliding_window_cache_dtype swa_bounded_replay use_kda_recoverssm use_replayssm
        user_specified_block_size user_specified_mamba_block_size
    """,
    "attention_config": """
        backend backend_per_kind disable_flashinfer_prefill disable_flashinfer_q_quantization
        flash_attn_max_num_splits_for_cuda_graph flash_attn_version flashinfer_paged_backend
        flex_attn_block_m flex_attn_block_n flex_attn_kv_block_size flex_attn_q_block_size
        hisparse_config indexer_decode_cp indexer_kv_dtype indexer_logits_dtype
        indexer_sparse_logits indexer_tp_shard_min_rows minimax_m3_indexer_cp
        minimax_m3_msa_decode_backend mla_prefill_backend sparse_mla_force_mqa
        sparse_mla_prefill_workspace_factor sparse_mla_shard_q sparse_mla_shard_q_min_tokens
        sparse_mla_shard_q_mode tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph
        trtllm_ragged_backend use_cudnn_prefill use_non_causal use_prefill_decode_attention
        use_prefill_query_quantization use_trtllm_attention use_trtllm_ragged_deepseek_prefill
    """,
    "mamba_config": """
        backend enable_stochastic_rounding prefill_backend ssu_algorithm
        stochastic_rounding_philox_rounds
    """,
    "engram_config": """
        cpu_offload disk_offload dp_shared_memory embedding_across_dp peer_group_fetch
        peer_group_rdma_inflight peer_group_size peer_group_store peer_group_thp_dir
        peer_group_transport use_thp
    """,
    "kernel_config": """
        amd_kernels b12x_moe_uncompressed_scales deepep_v2_do_cpu_sync deepep_v2_do_expand
        enable_cutedsl_warmup enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
        enable_jit_warmup enable_rocm_aiter_gemm_warmup enable_rocm_segmented_attn_autotune
        flashinfer_sparse_mla_kernel ir_op_priority linear_backend linear_backend_per_quant
        moe_backend monokernel rdna_hybrid_w4a16_prefill_dequant sparse_indexer_topk_backend
        step5_attention_backend
    """,
    "lora_config": """
        default_mm_loras enable_embedding_modules enable_mixed_moe_lora_format
        enable_moe_shared_loras enable_tower_connector_lora fully_sharded_loras lora_dtype
        max_cpu_loras max_expert_lora_rank max_lora_cls_labels max_lora_rank max_loras
        specialize_active_lora split_k_reduction target_modules
    """,
    "speculative_config": """
        attention_backend code_revision custom_method disable_eagle_block_drop
        disable_lookahead_block_hashes disable_padded_drafter_batch
        draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization
        draft_load_config draft_model_config draft_parallel_config draft_sample_method
        draft_temperature_scale draft_tensor_parallel_size dspark_draft_topk
        enable_adaptive_verification enforce_eager fly_entropy_threshold fly_entropy_top_k
        fly_window_size index_share_for_mtp_iteration kv_cache_dtype max_model_len method model
        moe_backend num_speculative_tokens num_speculative_tokens_per_batch_size parallel_drafting
        prefill_context_kv_only prefill_skip_draft_verification prompt_lookup_max prompt_lookup_min
        quantization rejection_sample_method resolved_draft_num_redundant_experts revision
        speculative_token_tree speculator_options subfolder suffix_decoding_corpus_tokens
        suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
        suffix_decoding_max_tree_depth suffix_decoding_min_token_prob synthetic_acceptance_length
        synthetic_acceptance_rate synthetic_acceptance_rates target_model_config
        target_parallel_config tensor_parallel_size use_heterogeneous_vocab
        use_local_argmax_reduction xpress_topc
    """,
    "parallel_config": """
        all2all_backend all2all_timeout_seconds assigned_physical_gpu_ids
        cp_kv_cache_interleave_size cpu_distributed_timeout_seconds data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip
        data_parallel_master_port data_parallel_rank data_parallel_rank_local data_parallel_rpc_port
        data_parallel_size data_parallel_size_local dbo_decode_token_threshold
        dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
        dcp_q_replicate decode_context_parallel_size disable_custom_all_reduce
        disable_nccl_for_dp_synchronization distributed_executor_backend distributed_timeout_seconds
        dp_sync_interval elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo
        enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel
        enable_fault_tolerance enable_hc_sp enable_shm_tensor_arena eplb_config
        expert_placement_strategy fault_tolerance_config is_moe_model master_addr master_port
        max_parallel_loading_workers mori_ep_v2 nnodes node_rank numa_bind numa_bind_cpus
        numa_bind_nodes pipeline_parallel_size placement_group prefill_context_parallel_size rank
        ray_runtime_env ray_workers_use_nsight sd_worker_cls tensor_parallel_size ubatch_size
        worker_cls worker_extension_cls world_size
    """,
    "scheduler_config": """
        async_scheduling async_scheduling_depth cache_aware_admission_threshold
        cache_aware_admission_window disable_chunked_mm_input disable_hybrid_kv_cache_manager
        enable_chunked_prefill enable_prefill_hold encoder_cache_size is_multimodal_model
        long_prefill_token_threshold long_prefill_token_threshold_adaptive
        max_async_kv_loads_per_step max_long_partial_prefills max_num_active_seqs
        max_num_batched_tokens max_num_encoder_input_tokens max_num_inflight_kv_loads
        max_num_partial_prefills max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens
        max_num_seqs policy pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight
        prefill_schedule_interval runner_type scheduler_cls scheduler_reserve_full_isl
        stream_interval watermark
    """,
    "compilation_config": """
        backend cache_dir compilation_time compile_cache_save_format compile_mm_encoder
        compile_ranges_endpoints compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs
        cudagraph_decoder_replay cudagraph_mm_encoder cudagraph_mode cudagraph_num_of_warmups
        cudagraph_specialize_lora custom_ops debug_dump_path decode_cudagraph_capture_request_sizes
        decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold disabled_custom_ops
        dynamic_shapes_config enabled_custom_ops encoder_compilation_time
        encoder_cudagraph_max_frames_per_batch encoder_cudagraph_max_images_per_batch
        encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch
        encoder_cudagraph_token_budgets fast_moe_cold_start inductor_compile_config inductor_passes
        ir_enable_torch_wrap local_cache_dir max_cudagraph_capture_size
        max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
        max_prefill_cudagraph_capture_tokens mode pass_config prefill_cudagraph_capture_token_sizes
        splitting_ops static_all_moe_layers static_forward_context traced_files
        use_breakable_cudagraph use_inductor_graph_partition
    """,
    "pass_config": """
        eliminate_noops enable_qk_norm_rope_fusion enable_sp fi_allreduce_fusion_max_size_mb
        fuse_act_padding fuse_act_quant fuse_allreduce_rms fuse_attn_quant fuse_gemm_comms
        fuse_mla_dual_rms_norm fuse_norm_quant fuse_qk_norm_rope_kvcache fuse_rope_kvcache
        fuse_rope_kvcache_cat_mla rope_kvcache_fusion_max_token_num sp_min_token_num
    """,
    "device_config": """
        device device_type
    """,
    "offload_config": """
        offload_backend prefetch uva
    """,
}
_VLLM_VARIABLES = """
    ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE
    ALLOW_INSECURE_SERIALIZATION ALLOW_LONG_MAX_MODEL_LEN ALLOW_RUNTIME_LORA_UPDATING
    ALLREDUCE_USE_FLASHINFER ALLREDUCE_USE_FLASHINFER_PCIE_IPC ALLREDUCE_USE_SYMM_MEM API_KEY
    ASSETS_CACHE ASSETS_CACHE_MODEL_CLEAN AUDIO_FETCH_TIMEOUT B12X_MOE_FP4_FORCE_A16 BATCH_INVARIANT
    BEAM_ALWAYS_CONSTRAIN_OUTPUT BLOCKSCALE_FP8_GEMM_FLASHINFER BUILD_COMMIT BUILD_PIPELINE
    BUILD_URL CACHE_ROOT CHAT_TEMPLATE_FUEL CHAT_TEMPLATE_RENDER_TIMEOUT CI_USE_S3
    COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD COMPILE_CACHE_SAVE_FORMAT COMPILE_ON_ONE_RANK
    COMPUTE_NANS_IN_LOGITS CONFIDENTIAL_COMPUTE CONFIGURE_LOGGING CONFIG_ROOT CPU_ATTN_SPLIT_KV
    CPU_CI_ENV CPU_INT4_W4A8 CPU_KVCACHE_SPACE CPU_NUM_OF_RESERVED_CPU CPU_OMP_THREADS_BIND
    CPU_SGL_KERNEL CUDAGRAPH_WARMUP_ONCE_PER_REGIME CUDART_SO_PATH CUDA_COMPATIBILITY_PATH
    CUSTOM_SCOPES_FOR_PROFILING DBO_COMM_SMS DCP_Q_REPLICATE DEBUG_DUMP_PATH
    DEBUG_LOG_API_SERVER_RESPONSE DEBUG_MFU_METRICS DEBUG_WORKSPACE DEEPEPLL_NVFP4_DISPATCH
    DEEPEP_BUFFER_SIZE_MB DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE DEEPEP_LOW_LATENCY_USE_MNNVL
    DEEPEP_V2_ALLOW_HYBRID_MODE DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION DEEPEP_V2_PREFER_OVERLAP
    DEEP_GEMM_WARMUP DISABLED_KERNELS DISABLE_COMPILE_CACHE
    DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION DISABLE_LOG_LOGO DISABLE_PYNCCL
    DISABLE_REQUEST_ID_RANDOMIZATION DISABLE_SHARED_EXPERTS_STREAM DISTRIBUTED_USE_SPLIT_GROUP
    DOCKER_BUILD_CONTEXT DO_NOT_TRACK DP_MASTER_IP DP_MASTER_PORT DP_RANK DP_RANK_LOCAL DP_SIZE
    DSV41_EXPERT_COUNTS EC_SIDE_CHANNEL_HOST EC_SIDE_CHANNEL_PORT ELASTIC_EP_DRAIN_REQUESTS
    ELASTIC_EP_SCALE_UP_LAUNCH ENABLE_COHERE_API ENABLE_CUDAGRAPH_GC ENABLE_CUDA_COMPATIBILITY
    ENABLE_FLA_PACKED_RECURRENT_DECODE ENABLE_GEMM_RS ENABLE_HPC_OPS
    ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING ENABLE_INDUCTOR_MAX_AUTOTUNE ENABLE_MOE_DP_CHUNK
    ENABLE_PREGRAD_PASSES ENABLE_RESPONSES_API_STORE ENABLE_STARTUP_PLAN ENABLE_V1_MULTIPROCESSING
    ENFORCE_STRICT_TOOL_CALLING ENGINE_ITERATION_TIMEOUT_S ENGINE_READY_TIMEOUT_S
    EXECUTE_MODEL_TIMEOUT_SECONDS FASTSAFETENSORS_QUEUE_SIZE FLASHINFER_ALLREDUCE_BACKEND
    FLASHINFER_ALLREDUCE_FUSION_THRESHOLDS_MB FLASHINFER_AUTOTUNE_CACHE_DIR
    FLASHINFER_AUTOTUNE_SKIP_OPS FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS
    FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE
    FLASHINFER_MOE_BACKEND FLASHINFER_WORKSPACE_BUFFER_SIZE FLOAT32_MATMUL_PRECISION FORCE_AOT_LOAD
    FP8_MOE_REQUANT FP8_MOE_REQUANT_ACT GC_DEBUG GDN_DECODE_KERNEL
    GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS GPT_OSS_SYSTEM_TOOL_MCP_LABELS GPU_NIC_PCIE_MAPPING
    GPU_SYNC_CHECK HAS_FLASHINFER_CUBIN HOST_IP HTTP_MAX_REQUEST_BODY_SIZE HTTP_TIMEOUT_KEEP_ALIVE
    HUMMING_INPUT_QUANT_CONFIG HUMMING_MOE_GEMM_TYPE HUMMING_ONLINE_QUANT_CONFIG
    HUMMING_USE_F16_ACCUM IMAGE_FETCH_TIMEOUT IMAGE_TAG KEEP_ALIVE_ON_ENGINE_DEATH
    KIMI_K3_AUX_ATTN_RES_STREAM KIMI_K3_GEMM_AR KIMI_K3_GEMM_RS KIMI_K3_HYBRID_EP_MOE
    KIMI_K3_LOW_LATENCY_DECODE KIMI_K3_SHARD_SP_SHARED_EXPERT KV_CACHE_LAYOUT
    KV_EVENTS_USE_INT_BLOCK_HASHES KV_OFFLOAD_MAX_BATCH_DESCRIPTORS LOGGING_COLOR
    LOGGING_CONFIG_PATH LOGGING_LEVEL LOGGING_PREFIX LOGGING_STREAM LOG_BATCHSIZE_INTERVAL
    LOG_MODEL_INSPECTION LOG_STATS_INTERVAL LOOPBACK_IP LORA_DISABLE_PDL LORA_ENABLE_DUAL_STREAM
    LORA_RESOLVER_CACHE_DIR LORA_RESOLVER_HF_REPO_LIST MAIN_CUDA_VERSION MARLIN_INPUT_DTYPE
    MARLIN_USE_ATOMIC_ADD MAX_AUDIO_CLIP_FILESIZE_MB MAX_AUDIO_DECODE_BYTES
    MAX_AUDIO_DECODE_DURATION_S MAX_AUDIO_PREPROCESS_WORKERS MAX_BAD_WORDS_TOTAL_TOKENS
    MAX_COMPLETION_PROMPTS MAX_EMBED_DECODE_BYTES MAX_IMAGE_PIXELS MAX_MEDIA_DOWNLOAD_SIZE_MB
    MAX_MEDIA_PREPROCESSING_BYTES MAX_MEDIA_REQUEST_DECODE_BYTES MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB
    MAX_NUM_BAD_WORDS MAX_N_SEQUENCES MAX_STOP_STRINGS MAX_STOP_TOKEN_IDS MAX_TOKENIZE_TOKENS
    MAX_TOKENS_PER_EXPERT_FP4_MOE MEDIA_CACHE MEDIA_CACHE_MAX_SIZE_MB MEDIA_CACHE_TTL_HOURS
    MEDIA_CONNECTOR MEDIA_FETCH_MAX_RETRIES MEDIA_LOADING_THREAD_COUNT MEDIA_URL_ALLOW_REDIRECTS
    MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS MLA_DISABLE MM_HASHER_ALGORITHM MODEL_REDIRECT_PATH
    MOE_DP_CHUNK_SIZE MOE_LOCALIZE_BACKFILL MOE_ROUTING_SIMULATION_STRATEGY MOE_SKIP_PADDING
    MOE_USE_DEEP_GEMM MOONCAKE_ABORT_REQUEST_TIMEOUT MOONCAKE_BOOTSTRAP_PORT
    MOONCAKE_CONNECTOR_TIMEOUT MOONCAKE_DISK_STAGING_USABLE_RATIO MOONCAKE_LOAD_RECV_THREADS
    MOONCAKE_STORE_SELECTIVE_LEASE MOONCAKE_STORE_TIER_LOG MORIIO_CONNECTOR_READ_MODE
    MORIIO_NUM_WORKERS MORIIO_POST_BATCH_SIZE MORIIO_QP_PER_TRANSFER
    MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD MORI_EP_V2 MQ_MAX_CHUNK_BYTES_MB
    MSGPACK_ZERO_COPY_THRESHOLD MULTI_STREAM_GEMM_TOKEN_THRESHOLD MXFP4_EMULATION_DEQUANT_AT_LOAD
    MXFP4_USE_MARLIN MXFP8_EMULATION_DEQUANT_AT_LOAD NCCL_INCLUDE_PATH NCCL_SO_PATH
    NIC_SELECTION_VARS NIXL_ABORT_REQUEST_TIMEOUT NIXL_EP_MAX_NUM_RANKS NIXL_SIDE_CHANNEL_HOST
    NIXL_SIDE_CHANNEL_PORT NO_USAGE_STATS NVFP4_GEMM_BACKEND NVTX_SCOPES_FOR_PROFILING
    OBJECT_STORAGE_SHM_BUFFER_NAME P2P_HANDSHAKE_TIMEOUT_S P2P_IDLE_TIMEOUT_S P2P_MAX_PEERS
    P2P_SIDE_CHANNEL_HOST P2P_SIDE_CHANNEL_PORT P2P_TRANSFER_STALL_TIMEOUT_S PATTERN_MATCH_DEBUG
    PLE_CPU_OFFLOAD PLUGINS PORT PP_LAYER_PARTITION PP_TRANSPORT PROCESS_NAME_PREFIX
    RAISE_ON_LOGIT_NANS RANDOMIZE_DP_DUMMY_INPUTS RAY_BUNDLE_INDICES RAY_DP_PACK_STRATEGY
    RAY_DP_PLACEMENT_NODE_IPS RAY_EXTRA_ENV_VARS_TO_COPY RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY
    RAY_PER_WORKER_GPUS REGEX_COMPILATION_TIMEOUT_S RELOAD_MODE REPLICATE_EMBED
    REQUEST_BODY_LOG_LEVEL RESIDUAL_SP_MIN_TOKENS RINGBUFFER_WARNING_INTERVAL
    ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS
    ROCM_AITER_MLA_ASM_PADDING ROCM_AITER_MLA_DCP_VERIFY ROCM_AITER_MOE_DISPATCH_POLICY
    ROCM_ENGRAM_HIP_VMM ROCM_FP8_MFMA_PAGE_ATTN ROCM_FP8_PADDING ROCM_MOE_PADDING ROCM_MONO_DECODE
    ROCM_MUSE_MOE_ONLINE_QUANT ROCM_MUSE_MOE_REDUCE_DTYPE ROCM_MUSE_SP_MIN_TOKENS
    ROCM_PARALLEL_INDEX_TOPK ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16 ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB
    ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB ROCM_QUICK_REDUCE_QUANTIZATION
    ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB ROCM_SHUFFLE_KV_CACHE_LAYOUT
    ROCM_SLEEP_MEM_CHUNK_SIZE ROCM_USE_AITER ROCM_USE_AITER_CUSTOM_AR
    ROCM_USE_AITER_FLYDSL_SPARSE_MLA ROCM_USE_AITER_FP4BMM ROCM_USE_AITER_FP4_ASM_GEMM
    ROCM_USE_AITER_FP8BMM ROCM_USE_AITER_FUSION_SHARED_EXPERTS ROCM_USE_AITER_LINEAR
    ROCM_USE_AITER_LINEAR_HIPBMM ROCM_USE_AITER_MHA ROCM_USE_AITER_MLA ROCM_USE_AITER_MOE
    ROCM_USE_AITER_MOE_A4W4_DSV4 ROCM_USE_AITER_MOE_SITUV2 ROCM_USE_AITER_MOE_SITUV2_A8W4
    ROCM_USE_AITER_PAGED_ATTN ROCM_USE_AITER_RMSNORM ROCM_USE_AITER_TRITON_GEMM
    ROCM_USE_AITER_TRITON_ROPE ROCM_USE_AITER_TRITON_SPARSE_MLA ROCM_USE_AITER_UNIFIED_ATTENTION
    ROCM_USE_SKINNY_GEMM ROCM_VIT_FP8_PAD_HEAD_DIM RPC_BASE_PATH RPC_TIMEOUT RUST_FRONTEND_PATH
    SERVER_DEV_MODE SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD SKINNY_GEMM_MAX_WEIGHT_BYTES
    SKIP_MODEL_NAME_VALIDATION SKIP_P2P_CHECK SKIP_PRECOMPILED_VERSION_SUFFIX SKIP_VERSION_SUFFIX
    SPARSE_INDEXER_MAX_DECODE_LOGITS_MB SPARSE_INDEXER_MAX_LOGITS_MB SSM_CONV_STATE_LAYOUT
    STEP5_SHARD_SP_SHARED_EXPERT STRICT_QUANT_SCHEME SYSTEM_START_DATE TARGET_DEVICE
    TEST_FORCE_FP8_MARLIN TEST_FORCE_LOAD_FORMAT TOOL_JSON_ERROR_AUTOMATIC_RETRY
    TOOL_PARSE_REGEX_TIMEOUT_SECONDS TPU_BUCKET_PADDING_GAP TPU_MOST_MODEL_LEN TPU_USING_PATHWAYS
    TRACE_FUNCTION TRITON_FORCE_FIRST_CONFIG TRITON_JIT_WARMUP_NUM_THREADS TRITON_USE_TD
    TUNED_CONFIG_FOLDER USAGE_SOURCE USAGE_STATS_SERVER USE_AOT_COMPILE USE_BREAKABLE_CUDAGRAPH
    USE_BYTECODE_HOOK USE_DEEP_GEMM USE_DEEP_GEMM_E8M0 USE_DEEP_GEMM_TMA_ALIGNED_SCALES
    USE_DIRECT_DCP_A2A USE_DIRECT_DCP_KV_GATHER USE_DIRECT_DCP_Q_GATHER
    USE_EXPERIMENTAL_PARSER_CONTEXT USE_FASTOKENS USE_FBGEMM USE_FLASHINFER_MOE_FP16
    USE_FLASHINFER_MOE_FP4 USE_FLASHINFER_MOE_FP8 USE_FLASHINFER_MOE_INT4
    USE_FLASHINFER_MOE_MXFP4_BF16 USE_FLASHINFER_MOE_MXFP4_MXFP8
    USE_FLASHINFER_MOE_MXFP4_MXFP8_CUTLASS USE_FLASHINFER_SAMPLER USE_FUSED_MOE_GROUPED_TOPK
    USE_FUSED_MQA_TOPK USE_HW_AGNOSTIC USE_LAYERNAME USE_LOCALITY_DOMAINS USE_MEGA_AOT_ARTIFACT
    USE_MODELSCOPE USE_NCCL_SYMM_MEM USE_NVFP4_CT_EMULATIONS USE_OINK_OPS USE_PRECOMPILED
    USE_PRECOMPILED_RUST USE_RAY_COMPILED_DAG_CHANNEL_TYPE USE_RAY_COMPILED_DAG_OVERLAP_COMM
    USE_RAY_V2_EXECUTOR_BACKEND USE_RAY_WRAPPED_PP_COMM USE_RUST_BENCH USE_RUST_FRONTEND
    USE_SIMPLE_KV_OFFLOAD USE_SPINLOOP_EXT USE_STANDALONE_COMPILE USE_TRITON_AWQ USE_V2_MODEL_RUNNER
    V1_OUTPUT_PROC_CHUNK_SIZE V1_USE_OUTLINES_CACHE VIDEO_FETCH_TIMEOUT VIDEO_LOADER_BACKEND
    WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY WEIGHT_OFFLOADING_DISABLE_UVA WORKER_MULTIPROC_METHOD
    WORKER_SHUTDOWN_TIMEOUT_SECONDS WSL2_ENABLE_PIN_MEMORY XGRAMMAR_CACHE_MB XLA_CACHE_PATH
    XLA_CHECK_RECOMPILATION XLA_USE_SPMD XPU_ENABLE_XPU_GRAPH XPU_FORCE_N_CONTIG_WEIGHT
    XPU_INC_WNA16_BACKEND XPU_PP_MICROBATCH XPU_SUPPORT_FP8_QUERY XPU_USE_SAMPLER_KERNEL
    ZENTORCH_WEIGHT_PREPACK
"""
_OTHER_VARIABLES = """
    AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_CONNECTION_STRING
    AZURE_STORAGE_ENDPOINT_SUFFIX AZURE_STORAGE_SAS_TOKEN CMAKE_BUILD_TYPE CUDA_HOME
    CUDA_VISIBLE_DEVICES FORCE_COLOR K_SCALE_CONSTANT LD_LIBRARY_PATH LOCAL_RANK MAX_JOBS
    MOONCAKE_PREFERRED_SEGMENT MOONCAKE_REQUESTER_LOCAL_HOSTNAME NO_COLOR NVCC_THREADS
    Q_SCALE_CONSTANT S3_ACCESS_KEY_ID S3_ENDPOINT_URL S3_SECRET_ACCESS_KEY VERBOSE V_SCALE_CONSTANT
"""

SECTIONS = {section: frozenset(names.split()) for section, names in _SECTIONS.items()}
"""A section with no entry here, such as `logging_config`, has nothing that could change KV."""
SECTIONS["draft_model_config"] = SECTIONS["model_config"]
SECTIONS["draft_load_config"] = SECTIONS["load_config"]

VARIABLES = frozenset(
    [*_OTHER_VARIABLES.split(), *(f"VLLM_{name}" for name in _VLLM_VARIABLES.split())]
)
