"""Four-layer models with seeded random weights, and the tokenizer that they share."""

import itertools
import zlib

VOCABULARY, WIDTH, LAYERS = 512, 64, 4
PAD, BOS, EOS = 0, 1, 2
WINDOW = 8
ROPE_SWITCH = 12  # the length above which LongRoPE takes its other tables

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_MLP = {"intermediate_size": 96}
_GROUPED = {**_MLP, "num_key_value_heads": 2}
_WIDE_HEADS = {**_GROUPED, "head_dim": 32}  # not hidden_size / heads
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = {**_WIDE_HEADS, **_ALTERNATING, "query_pre_attn_scalar": 32}
_DEEPSEEK = {
    **dict.fromkeys(
        ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16
    ),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_key_value_heads", "n_routed_experts"), 4),
}
_MROPE = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
_QWEN3_VL = {
    "text_config": {**_COMMON, **_WIDE_HEADS, "rope_scaling": _MROPE},
    "vision_config": {**_VISION, "deepstack_visual_indexes": []},
}
_QWEN3_5 = {
    "text_config": {
        **_COMMON,
        **_WIDE_HEADS,
        "rope_parameters": {**_MROPE, "rope_theta": 1e4, "partial_rotary_factor": 1.0},
        "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
        **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
        **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
    },
    "vision_config": _VISION,
}
_GEMMA4 = {**_WIDE_HEADS, **_ALTERNATING, "sliding_window": 64, "global_head_dim": 64}
_SHARING = {
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}

# name: (model_type, what differs from _COMMON)
ARCHITECTURES = {
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "llama-big-vocabulary": ("llama", {**_GROUPED, "tie_word_embeddings": True, "vocab_size": 70_000}),
    "llama-loud": ("llama", _GROUPED),  # a residual stream whose squares overflow fp16
    "llama-narrow-cache": ("llama", {**_MLP, "num_key_value_heads": 1}),  # two layers hold one embedding
    "qwen2": ("qwen2", _GROUPED),
    "qwen2-windowed": (
        "qwen2",
        {**_GROUPED, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0},
    ),
    "qwen3": ("qwen3", {**_WIDE_HEADS, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", {**_WIDE_HEADS, **_EXPERTS, "num_experts": 4}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": WINDOW}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 1e4}),  # Optimum drops this cap
    "gemma3": ("gemma3_text", _GEMMA),
    "gemma4": ("gemma4_unified_text", {**_GEMMA4, "num_global_key_value_heads": 1, "attention_k_eq_v": True}),
    "gemma4-sharing": (
        "gemma4_text",
        _GEMMA4 | _SHARING,
    ),  # later layers have no cache; each has an embedding
    "phi2": ("phi", {**_MLP, "num_attention_heads": 2, "partial_rotary_factor": 0.5}),
    "phi3": ("phi3", {**_GROUPED, "original_max_position_embeddings": 1024}),
    "phi3-longrope": (
        "phi3",
        {**_GROUPED, "original_max_position_embeddings": ROPE_SWITCH, "rope_scaling": _LONGROPE},
    ),
    "granite": (
        "granite",
        {**_GROUPED, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.25},
    ),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", _MLP),
    "falcon": ("falcon", {}),
    "opt": ("opt", {"ffn_dim": 96}),
    "bloom": ("bloom", {}),
    "lfm2": ("lfm2", {**_GROUPED, "layer_types": ["conv", "conv", "full_attention", "conv"]}),
    "qwen3-vl": ("qwen3_vl", _QWEN3_VL),
    "qwen3.5": ("qwen3_5", _QWEN3_5),
    "olmo2": ("olmo2", _GROUPED),
    "cohere": ("cohere", _GROUPED),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gpt-bigcode": ("gpt_bigcode", {}),
    "stablelm": ("stablelm", {**_GROUPED, "partial_rotary_factor": 0.5}),
    "mpt": ("mpt", {}),
    "deepseek-v3": ("deepseek_v3", {**_MLP, **_EXPERTS, **_DEEPSEEK}),  # keys and values differ in size
    "gpt-oss": ("gpt_oss", {**_WIDE_HEADS, **_ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "opt-projected": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32}),
    "opt-post-norm": ("opt", {"ffn_dim": 96, "do_layer_norm_before": False}),
    "bert": ("bert", _MLP),
    "modernbert": ("modernbert", {**_MLP, "local_attention": WINDOW}),  # pre-norm, like a decoder
}

NEEDS_TRANSFORMERS_5 = {"qwen3.5", "gemma4", "gemma4-sharing"}

PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_checkpoint(arch, folder):
    import torch
    import transformers

    model_type, settings = ARCHITECTURES[arch]
    if "vision_config" in settings:
        auto = transformers.AutoModelForImageTextToText
    else:
        auto = (
            transformers.AutoModelForMaskedLM if arch.endswith("bert") else transformers.AutoModelForCausalLM
        )
        settings = _COMMON | settings
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(zlib.crc32(arch.encode()))
        model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
        randomise(model)
        model.get_input_embeddings().weight.mul_(3)
        for name, weight in model.named_parameters():
            if arch == "llama-loud" and name.split(".")[-2] in ("embed_tokens", "o_proj", "down_proj"):
                weight.mul_(500)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 0.9)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def randomise(model):
    """The usual initial values would hide faults: flat logits, zero biases, a zero row for padding."""
    import torch

    for weight in model.parameters():
        weight.copy_(0.1 * torch.randn_like(weight) + (weight if weight.ndim == 1 else 0))


def save_text_decoder(source, folder):
    """The Llama inside SmolVLM, as a checkpoint of its own: no exporter here takes the whole model."""
    import transformers

    whole = transformers.AutoModelForImageTextToText.from_pretrained(source)
    settings = whole.config.text_config.to_dict() | {"pad_token_id": 2}
    decoder = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | {"num_hidden_layers": 0}))
    decoder.model, decoder.lm_head = whole.model.text_model, whole.lm_head
    decoder.config.num_hidden_layers = len(decoder.model.layers)
    decoder.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def make_tokenizer():
    """Byte-level BPE: three special tokens, every byte, and pairs of common letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GPT2TokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product("Ġetaoinshrdlcumw", "etaoinshrdlcumwf"))[: VOCABULARY - len(tokens)]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return GPT2TokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=special[PAD],
        bos_token=special[BOS],
        eos_token=special[EOS],
        chat_template=_CHAT_TEMPLATE,
    )
