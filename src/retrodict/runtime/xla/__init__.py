"""Running functions through JAX. Import these modules only where JAX is needed."""
