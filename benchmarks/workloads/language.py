"""Language models. The transformers train without dropout and without a vocabulary's head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .program import Outputs, Program, Step, backward, regress


def _train_blocks(model: Any, tokens: Tensor, target: Tensor) -> Outputs:
    if target.dtype == torch.float64 and hasattr(model.config, "num_experts"):
        model.set_experts_implementation("eager")  # torch's grouped_mm has no float64
    return regress(model, model(tokens, use_cache=False).last_hidden_state, target)


class _RotaryTable(nn.Module):
    """Computed once, so that float64 gets the same sines. The angles' rounding would otherwise
    outweigh the products' errors, and change which experts a router chooses."""

    def __init__(self, rotary: nn.Module, tokens: int) -> None:
        super().__init__()
        self.cos, self.sin = map(nn.Buffer, rotary(torch.empty(0), torch.arange(tokens)[None]))

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.cos, self.sin


def _training(model: Any, batch: int, tokens: int) -> Step:
    if hasattr(model, "rotary_emb"):
        model.rotary_emb = _RotaryTable(model.rotary_emb, tokens)
    text = torch.randint(model.config.vocab_size, (batch, tokens))
    return partial(_train_blocks, model, text, torch.randn(batch, tokens, model.config.hidden_size))


def _model(kind: str, head: str = "AutoModel", /, **settings: Any) -> Any:
    import transformers

    no_special_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(kind, **no_special_tokens, **settings)
    return getattr(transformers, head).from_config(config)


def _llama_settings(layers: int, width: int, heads: int, kv_heads: int, mlp: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "max_position_embeddings": 8192,
    }


def compiled_gpt2(batch: int, tokens: int, layers: int, width: int, heads: int) -> Step:
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = _model("gpt2", n_layer=layers, n_embd=width, n_head=heads, **no_dropout)
    for block in model.h:
        block.compile()  # the blocks share one compilation
    return _training(model, batch, tokens)


def llama(tokens: int, **shape: int) -> Step:
    return _training(_model("llama", **_llama_settings(**shape)), 1, tokens)


def mixture_of_experts(batch: int, tokens: int, experts: int, chosen: int, **shape: int) -> Step:
    settings = _llama_settings(**shape) | {"num_experts": experts, "num_experts_per_tok": chosen}
    return _training(_model("olmoe", **settings), batch, tokens)


def _generate(model: Any, prompts: Tensor, new_tokens: int) -> Outputs:
    generated = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return Outputs(generated.logits[-1])


def decoding(batch: int, prompt: int, new_tokens: int, words: int, **shape: int) -> Step:
    settings = _llama_settings(**shape) | {"vocab_size": words, "tie_word_embeddings": True}
    model = _model("llama", "AutoModelForCausalLM", **settings).eval()
    return partial(_generate, model, torch.randint(words, (batch, prompt)), new_tokens=new_tokens)


def _train_lstm(model: nn.ModuleList, text: Tensor) -> Outputs:
    embedding, recurrence, head = model
    logits = head(recurrence(embedding(text[:-1]))[0]).flatten(0, 1)
    return backward(model, logits, nn.functional.cross_entropy(logits, text[1:].flatten()))


def lstm(batch: int, tokens: int, layers: int, width: int, words: int) -> Step:
    parts = [nn.Embedding(words, width), nn.LSTM(width, width, layers), nn.Linear(width, words)]
    return partial(_train_lstm, nn.ModuleList(parts), torch.randint(words, (tokens + 1, batch)))


def _embed(encoder: nn.Module, tokens: Tensor, is_padding: Tensor) -> Outputs:
    with torch.no_grad():
        return Outputs(encoder(tokens, src_key_padding_mask=is_padding)[~is_padding])


def padded_encoder(batch: int, tokens: int, layers: int, width: int, heads: int) -> Step:
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
    is_padding = torch.arange(tokens) > torch.randint(tokens // 8, tokens, (batch, 1))
    encoder = nn.TransformerEncoder(layer, layers).eval()
    return partial(_embed, encoder, torch.randn(batch, tokens, width), is_padding)


_TINY = dict(layers=1, width=32, heads=4, kv_heads=4, mlp=48)
PROGRAMS = {
    "gpt2": Program(
        "Compiled GPT-2 blocks",
        compiled_gpt2,
        usual=dict(batch=8, tokens=1024, layers=12, width=768, heads=12),
        tiny=dict(batch=2, tokens=16, layers=2, width=32, heads=2),
    ),
    "llama": Program(
        "Llama, long context",
        llama,
        usual=dict(tokens=8192, layers=2, width=4096, heads=32, kv_heads=32, mlp=11008),
        tiny=dict(_TINY, tokens=16),
        for_float64=dict(tokens=4096),
    ),
    "llama-gqa": Program(
        "Llama, grouped queries",
        llama,
        usual=dict(tokens=8192, layers=2, width=4096, heads=32, kv_heads=8, mlp=14336),
        tiny=dict(_TINY, tokens=16, kv_heads=2),
        for_float64=dict(tokens=4096),
    ),
    "experts": Program(
        "Mixture of experts",
        mixture_of_experts,
        usual=dict(batch=4, tokens=1024, experts=64, chosen=8)
        | dict(layers=2, width=2048, heads=16, kv_heads=16, mlp=1024),
        tiny=dict(_TINY, batch=2, tokens=16, experts=4, chosen=2),
    ),
    "decoding": Program(
        "Llama, decoding",
        decoding,
        usual=dict(batch=32, prompt=32, new_tokens=32, words=128256)
        | dict(layers=16, width=2048, heads=32, kv_heads=8, mlp=8192),
        tiny=dict(_TINY, batch=2, prompt=4, new_tokens=3, words=50, kv_heads=2),
    ),
    "lstm": Program(
        "LSTM",
        lstm,
        usual=dict(batch=64, tokens=128, layers=2, width=1024, words=10000),
        tiny=dict(batch=2, tokens=5, layers=2, width=16, words=50),
    ),
    "encoder": Program(
        "Padded TransformerEncoder",
        padded_encoder,
        usual=dict(batch=64, tokens=512, layers=6, width=768, heads=12),
        tiny=dict(batch=3, tokens=8, layers=1, width=16, heads=2),
    ),
}
