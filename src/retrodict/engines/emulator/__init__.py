"""An engine for costly models, which learns their outputs from few runs."""
