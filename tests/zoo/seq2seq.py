"""Encoder-decoders with seeded random weights: two encoder layers, and a decoder like the other models'."""

import zlib

from tests.zoo.architectures import BOS, EOS, LAYERS, PAD, VOCABULARY, WIDTH, make_tokenizer, randomise

MARKS = ("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech")
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, TIMESTAMP = range(
    VOCABULARY, VOCABULARY + len(MARKS) + 2
)
"""Whisper's own tokens. As in the real one they come last, and the last 1,501 are timestamps."""
TRANSCRIPT = [START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS]

_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_DECODER = {"d_model": WIDTH, "decoder_layers": LAYERS, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
_BOTH = {**_DECODER, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}
_TEXT = {**_IDS, "decoder_start_token_id": PAD, "forced_eos_token_id": None}
_IMAGE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}

SEQ2SEQ = {
    "whisper": {
        **_BOTH,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        "vocab_size": TIMESTAMP + 1501,
        "decoder_start_token_id": START,
        "begin_suppress_tokens": None,
    },
    "t5": {
        **_TEXT,
        **{"d_model": WIDTH, "d_kv": 16, "d_ff": 96, "num_heads": 4},
        **{"num_layers": 2, "num_decoder_layers": LAYERS, "tie_word_embeddings": False},
    },
    "bart": _BOTH | _TEXT,
    "mbart": _BOTH | _TEXT | {"scale_embedding": True},
    "marian": _BOTH | _TEXT | {"scale_embedding": True},
    "trocr": _DECODER | _TEXT | {"cross_attention_hidden_size": 32},
}
SEQ2SEQ["whisper-even"] = SEQ2SEQ["whisper"] | {"encoder_layers": LAYERS}  # as GenAI's builder needs
PRE_NORM = ("whisper", "t5", "mbart")


def save_checkpoint(arch, folder):
    import torch
    import transformers

    settings, arch = SEQ2SEQ[arch], arch.partition("-")[0]
    config = transformers.AutoConfig.for_model(arch, **settings)
    auto, tokenizer = transformers.AutoModelForSeq2SeqLM, make_tokenizer()
    if arch == "trocr":
        encoder = transformers.ViTConfig(**_IMAGE, image_size=32, patch_size=8)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            encoder, config, **_TEXT
        )
        auto = transformers.AutoModelForImageTextToText
        transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    if arch == "whisper":
        auto, tokenizer = transformers.AutoModelForSpeechSeq2Seq, _whisper_tokenizer(tokenizer)
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(zlib.crc32(arch.encode()))
        randomise(model := auto.from_config(config))
        model.get_decoder().get_input_embeddings().weight.mul_(3)
    if arch == "whisper":
        model.generation_config = _whisper_generation()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _whisper_tokenizer(plain):
    from tokenizers import Tokenizer
    from transformers import WhisperTokenizerFast

    tokenizer = Tokenizer.from_str(plain.backend_tokenizer.to_str().replace("endoftext", "pad"))
    tokenizer.add_special_tokens([f"<|{mark}|>" for mark in (*MARKS, "notimestamps")])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    return WhisperTokenizerFast(tokenizer_object=tokenizer, pad_token="<|endoftext|>")


def _whisper_generation():
    from transformers import GenerationConfig

    return GenerationConfig(
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        decoder_start_token_id=START,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        prev_sot_token_id=PREVIOUS,
        suppress_tokens=[PAD, BOS, EOS, *range(START, NO_TIMESTAMPS)],
        begin_suppress_tokens=[END],
        max_initial_timestamp_index=50,
        max_length=448,
    )
