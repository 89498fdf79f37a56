"""The No-U-Turn sampler, for any model that JAX can differentiate."""
