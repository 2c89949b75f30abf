"""The tensors that an architecture needs, by the names and shapes with which transformers saves them."""

from collections.abc import Container

from .architecture import Architecture, Attention, DeltaNet, Dense, Experts, ShortConvolution

type Shapes = dict[str, tuple[int, ...]]

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def needed_tensors(model: Architecture, present: Container[str]) -> Shapes:
    """Experts are saved either stacked or one by one, and the names that are `present` tell which."""
    width, is_lfm2 = model.width, model.model_type == "lfm2"
    shapes: Shapes = dict.fromkeys((EMBEDDINGS, HEAD), (model.vocabulary, width))
    shapes[f"model.{'embedding_norm' if is_lfm2 else 'norm'}.weight"] = (width,)
    norms = ["operator_norm", "ffn_norm"] if is_lfm2 else ["input_layernorm", "post_attention_layernorm"]
    if model.post_norm:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    in_every_layer: Shapes = {f"{name}.weight": (width,) for name in norms}
    if model.scales_layer_outputs:
        in_every_layer["layer_scalar"] = (1,)
    if model.per_layer_table:
        rows, channels = model.per_layer_table
        shapes["model.embed_tokens_per_layer.weight"] = (rows, channels * len(model.layers))
        shapes["model.per_layer_model_projection.weight"] = (channels * len(model.layers), width)
        shapes["model.per_layer_projection_norm.weight"] = (channels,)
        in_every_layer |= _linear("per_layer_input_gate", channels, width) | _linear(
            "per_layer_projection", width, channels
        )
        in_every_layer["post_per_layer_input_norm.weight"] = (width,)
    for index, layer in enumerate(model.layers):
        match layer.mixer:
            case Attention():
                mixer = _under("self_attn", _attention(model, layer.mixer))
            case DeltaNet():
                mixer = _under("linear_attn", _delta_net(model, layer.mixer))
            case ShortConvolution(kernel):
                projections = _linear("in_proj", 3 * width, width) | _linear("out_proj", width, width)
                mixer = _under("conv", projections | {"conv.weight": (width, 1, kernel)})
        if isinstance(layer.mlp, Dense):
            mlp = _dense(model, layer.mlp)
        else:
            mlp = _experts(model, layer.mlp, stacked=f"model.layers.{index}.mlp.experts.gate_up_proj" in present)
        shapes |= _under(
            f"model.layers.{index}", in_every_layer | mixer | _under("feed_forward" if is_lfm2 else "mlp", mlp)
        )
    return shapes


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, outputs: int, inputs: int, biases: bool = False) -> Shapes:
    return _under(name, {"weight": (outputs, inputs), **({"bias": (outputs,)} if biases else {})})


def _attention(model: Architecture, mixer: Attention) -> Shapes:
    queries, keys = mixer.heads * mixer.head_size, mixer.groups * mixer.head_size
    outputs = {"q_proj": 2 * queries if mixer.gate == "q_proj" else queries}
    if mixer.shares_from is None:
        outputs |= {"k_proj": keys} if mixer.values_are_keys else {"k_proj": keys, "v_proj": keys}
    if mixer.gate == "gate_proj":
        outputs["gate_proj"] = queries
    if model.model_type == "phi3":
        outputs = {"qkv_proj": sum(outputs.values())}
    shapes = _linear("o_proj", model.width, queries, mixer.output_biases)
    for name, size in outputs.items():
        shapes |= _linear(name, size, model.width, mixer.input_biases)
    if mixer.norm == "weighted":
        shapes |= {
            f"{name}_{'layernorm' if model.model_type == 'lfm2' else 'norm'}.weight": (mixer.head_size,)
            for name in ("qk" if mixer.shares_from is None else "q")
        }
    if mixer.has_sinks:
        shapes["sinks"] = (mixer.heads,)
    if model.model_type == "lfm2":
        shapes["out_proj.weight"] = shapes.pop("o_proj.weight")
    return shapes


def _delta_net(model: Architecture, mixer: DeltaNet) -> Shapes:
    values = mixer.heads * mixer.value_size
    convolved = 2 * mixer.groups * mixer.key_size + values
    if model.model_type == "qwen3_next":
        outputs = {"qkvz": convolved + values, "ba": 2 * mixer.heads}
    else:
        outputs = {"qkv": convolved, "z": values, "b": mixer.heads, "a": mixer.heads}
    return {
        **{f"in_proj_{name}.weight": (size, model.width) for name, size in outputs.items()},
        **_linear("out_proj", model.width, values),
        "conv1d.weight": (convolved, 1, mixer.kernel),
        "norm.weight": (mixer.value_size,),
        "dt_bias": (mixer.heads,),
        "A_log": (mixer.heads,),
    }


def _dense(model: Architecture, mlp: Dense) -> Shapes:
    if model.model_type == "phi3":
        return _linear("gate_up_proj", 2 * mlp.width, model.width) | _linear("down_proj", model.width, mlp.width)
    gate, up, down = ("w1", "w3", "w2") if model.model_type == "lfm2" else ("gate_proj", "up_proj", "down_proj")
    widening = _linear(gate, mlp.width, model.width, mlp.biases) | _linear(up, mlp.width, model.width, mlp.biases)
    return widening | _linear(down, model.width, mlp.width, mlp.biases)


def _experts(model: Architecture, mlp: Experts, *, stacked: bool) -> Shapes:
    count, width = mlp.count, model.width
    if mlp.clipped:
        return _linear("router", count, width, biases=True) | {
            "experts.gate_up_proj": (count, width, 2 * mlp.width),
            "experts.gate_up_proj_bias": (count, 2 * mlp.width),
            "experts.down_proj": (count, mlp.width, width),
            "experts.down_proj_bias": (count, width),
        }
    expert = _dense(model, Dense(mlp.width, "silu"))
    shapes = _linear("gate", count, width) | _linear("shared_expert_gate", 1, width) | _under("shared_expert", expert)
    if stacked:
        return shapes | {
            "experts.gate_up_proj": (count, 2 * mlp.width, width),
            "experts.down_proj": (count, width, mlp.width),
        }
    for index in range(count):
        shapes |= _under(f"experts.{index}", expert)
    return shapes
