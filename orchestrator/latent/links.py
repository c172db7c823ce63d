"""The inner and outer links of RecursiveMAS.

Each ends in a LayerNorm whose gain is initialized to the scale of the receiver's embeddings. The attribute names are
keys in `links.safetensors`, and `optimizer.safetensors` indexes parameters in their order: neither may change.
"""

from torch import Tensor, nn


def _build_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(input_size), nn.Linear(input_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, output_size)
    )


def _build_layer_norm(size: int, gain: float) -> nn.Module:
    norm = nn.LayerNorm(size)
    nn.init.constant_(norm.weight, gain)
    return norm


class InnerLink(nn.Module):
    """LN(x + W₂·GELU(W₁·LN(x))), which maps a model's last hidden state to its next input embedding."""

    def __init__(self, size: int, gain: float) -> None:
        super().__init__()
        self.mlp = _build_mlp(size, size, size)
        self.norm = _build_layer_norm(size, gain)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.norm(x.float() + self.mlp(x.float()))
        return output


class OuterLink(nn.Module):
    """LN(W₃·x + W₂·GELU(W₁·LN(x))), which maps the sender's input embeddings to the receiver's."""

    def __init__(self, sender_size: int, receiver_size: int, gain: float) -> None:
        super().__init__()
        self.straight = nn.Linear(sender_size, receiver_size)  # W₃, the projection on the residual path
        self.mlp = _build_mlp(sender_size, 2 * receiver_size, receiver_size)
        self.norm = _build_layer_norm(receiver_size, gain)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.norm(self.straight(x) + self.mlp(x))
        return output
