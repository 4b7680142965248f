"""An MoE layer computed one token at a time, and helpers that compare outputs and gradients."""

import math

import torch


def reference_routing(layer, tokens):
    """For each token, its surviving (expert, weight) pairs."""
    config = layer.config
    probabilities = [(layer.router.weight @ token).softmax(0) for token in tokens]
    ranked = [sorted(range(config.expert_count), key=lambda e: -p[e]) for p in probabilities]
    room = [math.inf] * config.expert_count
    if layer.training and config.capacity_factor:
        share = config.top_k * len(tokens) / config.expert_count
        room = [math.ceil(config.capacity_factor * share)] * config.expert_count

    taken = [[] for _ in tokens]
    for rank in range(config.top_k):
        for experts, ranking in zip(taken, ranked, strict=True):
            if room[ranking[rank]] > 0:
                room[ranking[rank]] -= 1
                experts.append(ranking[rank])
    return [
        [
            (e, p[e] / (sum(p[other] for other in experts) if config.top_k > 1 else 1))
            for e in experts
        ]
        for experts, p in zip(taken, probabilities, strict=True)
    ]


def reference_expert(experts, index, token):
    hidden = experts.activation(experts.fc1.weight[index] @ token + experts.fc1.bias[index])
    return experts.fc2.weight[index] @ hidden + experts.fc2.bias[index]


def reference_moe(layer, tokens):
    return torch.stack(
        [
            sum(
                (weight * reference_expert(layer.experts, e, token) for e, weight in pairs),
                0 * token,
            )
            for token, pairs in zip(tokens, reference_routing(layer, tokens), strict=True)
        ]
    )


def gradients(output, *inputs):
    """Gradients of a fixed, uneven weighting of `output`."""
    weighting = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    weighting = (8 * weighting).round() / 8  # Exact in every dtype.
    return torch.autograd.grad((output * weighting).sum(), inputs, materialize_grads=True)


def leaves(dtype, *shapes, device="cpu"):
    """Random tensors, and exact copies of them in fp64."""
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    return tensors, [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_same_function(actual, inputs, expected, exact_inputs):
    tolerance = max(2 * torch.finfo(inputs[0].dtype).eps, 1e-5)
    results = [actual, *gradients(actual, *inputs)], [expected, *gradients(expected, *exact_inputs)]
    for result, wanted in zip(*results, strict=True):
        assert (result - wanted).norm() <= tolerance * wanted.norm()
