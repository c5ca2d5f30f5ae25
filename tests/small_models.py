"""Models of transformers that are small enough for tests, with random weights."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 16}


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, **LAYERS)
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
    config = transformers.BartConfig(vocab_size=64, d_model=16, **sizes)
    return transformers.BartForConditionalGeneration(config)


def bert():
    config = transformers.BertConfig(vocab_size=64, **LAYERS)
    return transformers.BertForSequenceClassification(config)


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=16, num_labels=3, **LAYERS)
    return transformers.ViTForImageClassification(config)


def wav2vec2():
    sizes = {"conv_dim": [4], "conv_stride": [400], "conv_kernel": [400]}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **sizes, **LAYERS)
    return transformers.Wav2Vec2ForCTC(config)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)
