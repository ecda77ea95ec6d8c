"""How many parameters a model has, and how many of them a step reads."""

from tokenway_worker.native.models.spec import LayerSpec, ModelSpec


def parameter_count(spec: ModelSpec) -> int:
    """Of the matrices. Norms and biases add less than a thousandth."""
    tables = 1 if spec.ties_embeddings else 2
    layers = sum(_layer_parameters(spec, layer, share_of_experts=1) for layer in spec.layers)
    return tables * spec.vocab_size * spec.hidden_size + round(layers)


def layer_parameters_read(spec: ModelSpec, rows: int) -> float:
    """How many of the layers' parameters a step of `rows` reads.

    Each row is taken to be as likely to choose one expert as another.
    """
    total = 0.0
    for layer in spec.layers:
        routing = layer.mlp.routing
        unchosen = 1 - routing.experts_per_token / routing.experts if routing else 0
        total += _layer_parameters(spec, layer, share_of_experts=1 - unchosen**rows)
    return total


def _layer_parameters(spec: ModelSpec, layer: LayerSpec, share_of_experts: float) -> float:
    mlp_rows: float = 3 * layer.mlp.width
    if layer.mlp.routing:
        mlp_rows = layer.mlp.routing.experts * (share_of_experts * mlp_rows + 1)
    return spec.hidden_size * (spec.qkv_width + spec.query_width + mlp_rows)
