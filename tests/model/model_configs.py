"""Small configs of today's architectures, each with its parameters as transformers 5.27.1 builds it.

tests/frameworks/real/test_parameter_counts.py checks those counts against transformers.
"""

BASE = {"num_hidden_layers": 8, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
BASE |= {"intermediate_size": 1408, "vocab_size": 4000, "hidden_act": "silu", "tie_word_embeddings": False}
BASE |= {"head_dim": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 192, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 96, "q_lora_rank": 128, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": 8, "head_dim": 16}
DEEPSEEK = EXPERTS | LATENT | {"n_routed_experts": 16, "n_shared_experts": 2, "first_k_dense_replace": 3}
LINEAR = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 96,
}
MAMBA = {"mamba_num_heads": 16, "mamba_head_dim": 48, "ssm_state_size": 32, "n_groups": 4, "mlp_hidden_act": "relu2"}
PLAIN = {"num_key_value_heads": 8, "hidden_act": "gelu", "intermediate_size": 2048}

_OWN_KEYS = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "phi3", "olmo2")},
    "mistral": {"sliding_window": 128},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 12, "shared_expert_intermediate_size": 768, "mlp_only_layers": [0, 5]},
    "qwen3_moe": EXPERTS | {"num_experts": 16, "decoder_sparse_step": 2, "head_dim": 128},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh", "sliding_window": 128, "tie_word_embeddings": True},
    "gemma3_text": {"hidden_act": "gelu_pytorch_tanh", "sliding_window": 128, "sliding_window_pattern": 4},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK | {"n_group": 4, "topk_group": 2, "num_nextn_predict_layers": 1},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 128}
    | {"layer_types": ["sliding_attention", "full_attention"] * 4},
    "glm4_moe": EXPERTS | {"n_routed_experts": 16, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "llama4_text": {"num_local_experts": 8, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
    | {"intermediate_size_mlp": 2816},
    "gpt_neox": PLAIN,
    "mpt": PLAIN | {"tie_word_embeddings": True},
    "qwen3_next": EXPERTS
    | LINEAR
    | {"num_experts": 16, "shared_expert_intermediate_size": 192, "full_attention_interval": 4},
    "nemotron_h": EXPERTS
    | MAMBA
    | {"hybrid_override_pattern": "ME*EM-ME", "n_routed_experts": 16}
    | {"moe_shared_expert_intermediate_size": 384},
    "ernie4_5_moe": {"moe_num_experts": 16, "moe_k": 2, "moe_intermediate_size": 192, "moe_num_shared_experts": 2}
    | {"moe_layer_start_index": 1, "moe_layer_end_index": 7},
}
CONFIGS = {name: BASE | keys | {"model_type": name} for name, keys in _OWN_KEYS.items()}
CONFIGS["t5"] = {
    "model_type": "t5",
    "num_layers": 6,
    "num_decoder_layers": 3,
    "d_model": 512,
    "num_heads": 8,
    "d_kv": 32,
}
CONFIGS["t5"] |= {"d_ff": 1024, "feed_forward_proj": "gated-gelu", "vocab_size": 4000, "is_encoder_decoder": True}

PARAMETERS = {
    "llama": 26_649_088,
    "qwen2": 26_655_232,
    "qwen3": 26_650_112,
    "phi3": 26_649_088,
    "olmo2": 26_654_208,
    "mistral": 26_649_088,
    "mixtral": 147_792_384,
    "qwen2_moe": 42_030_592,
    "qwen3_moe": 42_150_400,
    "gemma2": 24_609_280,
    "gemma3_text": 26_658_304,
    "deepseek_v2": 41_272_576,
    "deepseek_v3": 40_225_024,
    "gpt_oss": 148_015_744,
    "glm4_moe": 46_662_144,
    "llama4_text": 104_522_240,
    "gpt_neox": 29_316_096,
    "mpt": 27_222_528,
    "qwen3_next": 54_848_928,
    "nemotron_h": 20_813_712,
    "ernie4_5_moe": 48_726_640,
    "t5": 22_507_520,
}
