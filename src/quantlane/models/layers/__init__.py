"""Shared layers. They only launch operations, so they can be recorded in graphs."""

from quantlane.models.layers.attention import Attention
from quantlane.models.layers.delta_net import GatedDeltaNet
from quantlane.models.layers.feed_forward import FeedForward, MixtureOfExperts
from quantlane.models.layers.residual import (
    FusedNormResidual,
    Layer,
    Normalization,
    Norms,
    Residual,
    Sublayer,
)

__all__ = [
    "Attention",
    "FeedForward",
    "FusedNormResidual",
    "GatedDeltaNet",
    "Layer",
    "MixtureOfExperts",
    "Normalization",
    "Norms",
    "Residual",
    "Sublayer",
]
