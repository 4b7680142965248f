"""The one place where flags become a `TransformerConfig`. It refuses those that cannot work."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from fairseq_moe.errors import SettingError, flag, require_choice
from fairseq_moe.flags.declared import Flags, ModelFlags, read_flags
from fairseq_moe.flags.fork import check_fork_flags
from fairseq_moe.flags.placement import kept_layers, moe_layers, refuse_idle_frequencies
from fairseq_moe.moe import MoEConfig
from fairseq_moe.transformer.activations import ACTIVATIONS
from fairseq_moe.transformer.config import StackConfig, TransformerConfig

# Stock flags that our models do not implement.
UNSUPPORTED = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "adaptive_softmax_dropout",
    "base_layers",
    "char_inputs",
    "character_embeddings",
    "cross_self_attention",
    "decoder_xformers_att_config",
    "encoder_xformers_att_config",
    "merge_src_tgt_embed",
    "no_cross_attention",
    "quant_noise_pq",
    "quant_noise_scalar",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
    "tie_adaptive_proj",
    "tie_adaptive_weights",
)
LENGTH_LIMITS = {"encoder": "max_source_positions", "decoder": "max_target_positions"}


class Vocabulary(NamedTuple):
    """What a model takes from its dictionaries."""

    sizes: Mapping[str, int]
    """Of the "encoder", the "decoder" and the "output"."""
    language_tags: Mapping[str, tuple[int, ...]] = {}


def architecture(sides: tuple[str, ...]) -> str:
    return "moe_transformer" if "encoder" in sides else "moe_transformer_lm"


def read_config(flags: Flags, sides: tuple[str, ...], vocabulary: Vocabulary) -> TransformerConfig:
    """`flags` have their defaults already."""
    _refuse_unsupported(flags, sides)
    moe = read_flags(MoEConfig, flags, "moe_")
    if read_flags(ModelFlags, flags).moe_top1_expert and moe.top_k != 1:
        raise SettingError(f"--moe-top1-expert contradicts --moe-top-k {moe.top_k}; drop one.")
    refuse_idle_frequencies(flags, sides)
    stacks = {side: _stack(flags, side, sides, vocabulary) for side in sides}
    config = TransformerConfig(
        encoder=stacks.get("encoder"),
        decoder=stacks["decoder"],
        output_dim=int(flags["decoder_output_dim"]),
        output_size=vocabulary.sizes["output"],
        moe=moe,
        activation=str(flags["activation_fn"]),
        shared_embeddings=_shared_embeddings(flags),
        output_bias=bool(flags.get("moe_marian")),
        starts_from_padding=bool(flags.get("moe_marian")),
        scale_embeddings=not flags["no_scale_embedding"],
        normalize_embeddings=flags["layernorm_embedding"],
        dropout=flags["dropout"],
        attention_dropout=flags["attention_dropout"],
        activation_dropout=flags["activation_dropout"] or flags.get("relu_dropout") or 0.0,
        checkpoint_activations=flags["checkpoint_activations"] or flags["offload_activations"],
        offload_activations=flags["offload_activations"],
        compile=bool(flags["moe_compile"]),
    )
    _refuse_conflicts(config)
    return config


def max_length(flags: Flags, side: str) -> int:
    return flags.get(LENGTH_LIMITS[side]) or flags.get("tokens_per_sample") or 1024


def _shared_embeddings(flags: Flags) -> Literal["none", "decoder", "all"]:
    if flags.get("share_all_embeddings"):
        return "all"
    return "decoder" if flags["share_decoder_input_output_embed"] else "none"


def _stack(flags: Flags, side: str, sides: tuple[str, ...], vocabulary: Vocabulary) -> StackConfig:
    own = {key.removeprefix(f"{side}_"): flags[key] for key in flags if key.startswith(f"{side}_")}
    width, heads = own["embed_dim"], own["attention_heads"]
    if heads < 1 or width % heads:
        raise SettingError(
            f"--{side}-attention-heads {heads} does not divide --{side}-embed-dim {width}; "
            "change one of them."
        )
    kept, with_experts = kept_layers(flags, side), moe_layers(flags, side)
    return StackConfig(
        vocabulary_size=vocabulary.sizes[side],
        # Of the stock models, only the language model reads --decoder-input-dim.
        embedding_dim=width if "encoder" in sides else own["input_dim"],
        model_dim=width,
        hidden_dim=own["ffn_embed_dim"],
        expert_hidden_dim=flags["moe_expert_ffn_dim"] or own["ffn_embed_dim"],
        heads=heads,
        layer_count=len(kept),
        moe_layers=tuple(new for new, old in enumerate(kept) if old in with_experts),
        max_length=max_length(flags, side),
        positions=_positions(flags, own["learned_pos"]),
        normalize_before=own["normalize_before"],
        final_norm=own["normalize_before"]
        and not (side == "decoder" and flags.get("no_decoder_final_norm")),
        layerdrop=own["layerdrop"],
        language_tags=vocabulary.language_tags.get(side, ()),
    )


def _positions(flags: Flags, learned: bool) -> Literal["sinusoidal", "learned", "marian", "none"]:
    if flags["no_token_positional_embeddings"] or (flags.get("moe_no_sinusoids") and not learned):
        return "none"
    return "learned" if learned else "marian" if flags.get("moe_marian") else "sinusoidal"


def _refuse_unsupported(flags: Flags, sides: tuple[str, ...]) -> None:
    given = [name for name in UNSUPPORTED if flags.get(name)]
    if "encoder" not in sides:
        given += [
            key for key in ("encoder_moe_freq", "encoder_moe_layers") if flags[key] is not None
        ]
    for name in given:
        raise SettingError(f"{architecture(sides)} does not support {flag(name)}; drop that flag.")
    require_choice("activation_fn", str(flags["activation_fn"]), ACTIVATIONS)
    check_fork_flags(flags)


def _refuse_conflicts(config: TransformerConfig) -> None:
    encoder, decoder, moe = config.encoder, config.decoder, config.moe
    unequal_widths = encoder is not None and encoder.model_dim != decoder.model_dim
    conflicts = [
        (
            moe.router_class.reads_whole_sentence and decoder.moe_layers,
            f"--moe-router {moe.router} would read future words in the decoder; "
            + ("add --decoder-moe-freq 0." if encoder else "use another."),
        ),
        (
            moe.route_by != "token" and encoder is None,
            f"--moe-route-by {moe.route_by} needs a source, which a language model lacks; drop it.",
        ),
        (
            moe.route_by == "sentence" and unequal_widths,
            "--moe-route-by sentence routes the decoder by the encoder's output; "
            "make --decoder-embed-dim equal --encoder-embed-dim.",
        ),
        (
            config.shared_embeddings == "all" and unequal_widths,
            "--share-all-embeddings needs --decoder-embed-dim to equal --encoder-embed-dim.",
        ),
        (
            config.shared_embeddings != "none" and config.output_dim != decoder.embedding_dim,
            "shared embeddings need an output of their width; "
            f"give --decoder-output-dim {decoder.embedding_dim}.",
        ),
    ]
    needs_sizes_on_the_host = {
        "--moe-dispatch einsum": moe.dispatch == "einsum",
        "--moe-expert-parallel-size": moe.expert_parallel_size > 1,
    }
    conflicts += [
        (config.compile and used, f"--moe-compile does not work with {name}; drop one.")
        for name, used in needs_sizes_on_the_host.items()
    ]
    for wrong, message in conflicts:
        if wrong:
            raise SettingError(message)
