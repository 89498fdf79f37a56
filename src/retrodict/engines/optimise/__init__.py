"""The modes of a posterior, found from many starts without gradients."""
