"""The No-U-Turn sampler, for any model with gradients."""
