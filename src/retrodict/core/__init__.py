"""The problem and the contracts between its parts: a model predicts, the likelihood scores, an engine explores."""
